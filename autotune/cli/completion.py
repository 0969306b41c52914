"""Print the script that makes Tab complete commands, flags, settings and their values.

examples:
  eval "$(autotune completion bash)"        in ~/.bashrc
  eval "$(autotune completion zsh)"         in ~/.zshrc, after compinit
  autotune completion fish > ~/.config/fish/completions/autotune.fish
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shell", metavar="SHELL", choices=["bash", "zsh", "fish"], help="bash, zsh or fish"
    )


def run(arguments: argparse.Namespace) -> int:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["autotune"], shell=arguments.shell))
    return 0
