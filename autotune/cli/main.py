"""The `autotune` command: choose a subcommand, and turn its ending into an exit status."""

import argparse
import io
import os
import signal
import stat
import sys
from collections.abc import Sequence
from types import FrameType

from autotune import __version__
from autotune.cli import (
    calibrate,
    config,
    explain,
    export,
    plan,
    predict,
    presets,
    replay,
    report,
    shape,
    sweep,
    train,
    ui,
)
from autotune.cli.arguments import INTERRUPTED
from autotune.schema.errors import AutotuneError, BadInput, suggest

COMMANDS = {
    "sweep": sweep,
    "plan": plan,
    "explain": explain,
    "shape": shape,
    "calibrate": calibrate,
    "predict": predict,
    "replay": replay,
    "train": train,
    "export": export,
    "report": report,
    "ui": ui,
    "config": config,
    "presets": presets,
}


def main(argv: Sequence[str] | None = None) -> int:
    signal.signal(
        signal.SIGTERM, signal.default_int_handler
    )  # a scheduler's stop is as orderly as Ctrl-C
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _stop_on_hangup)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(
            errors="backslashreplace"
        )  # a name may have letters that the locale lacks
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except AutotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:  # such as `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return AutotuneError.exit_status


def _stop_on_hangup(number: int, frame: FrameType | None) -> None:
    """Stop as for Ctrl-C. The terminal is gone, and an error in writing to it must not cut the saving short."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the kernel and the shell each send one
    for descriptor in (1, 2):
        if stat.S_ISCHR(os.fstat(descriptor).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    signal.raise_signal(signal.SIGTERM)


def _dispatch(words: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="autotune",
        description="Find the fastest way to train a model on a cluster, with a few short real trials.",
        epilog="Start with `autotune sweep`. `autotune COMMAND --help` has examples.",
    )
    parser.add_argument("--version", action="version", version=f"autotune {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary, _, details = (command.__doc__ or "").partition("\n\n")
        command.add_arguments(
            subparsers.add_parser(
                name,
                help=summary.replace("%", "%%"),
                description=summary,
                epilog=details,
                formatter_class=argparse.RawDescriptionHelpFormatter,
            )
        )
    if not words or words[0].startswith("-"):
        parser.parse_args(words)
        parser.print_help(sys.stderr)
        return BadInput.exit_status
    if words[0] not in COMMANDS:
        raise BadInput(f"{words[0]} is not a command. {suggest(words[0], COMMANDS)}")
    # Asking the subcommand's own parser lets flags stand between overrides.
    status: int = COMMANDS[words[0]].run(
        subparsers.choices[words[0]].parse_intermixed_args(words[1:])
    )
    return status
