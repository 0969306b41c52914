"""Choose the subcommand of `autotune`, and turn the way that it ends into an exit status."""

import argparse
import atexit
import gc
import io
import os
import signal
import stat
import sys
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from autotune import __version__
from autotune.cli import (
    ask,
    calibrate,
    completion,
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
    tell,
    train,
    ui,
)
from autotune.cli.output import INTERRUPTED
from autotune.schema.errors import AutotuneError, BadInput, suggest

COMMANDS = {
    "sweep": sweep,
    "plan": plan,
    "ask": ask,
    "tell": tell,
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
    "completion": completion,
}
TAKE_A_COMMAND = ("sweep", "plan", "ask", "explain", "report")  # the user's own, after --
QUICK_COMMANDS = ("plan", "explain", "shape", "export", "report", "config")
ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command that the arguments name, and return its exit status."""
    if argv is None and sys.argv[1:] and sys.argv[1] in QUICK_COMMANDS:
        _collect_garbage_rarely()
    _stop_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        # A name may have letters that the locale lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except AutotuneError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # A reader such as `head` has left. Python would complain again when it flushes at exit.
        _discard_output(sys.stdout.fileno())
        return AutotuneError.exit_status


def _collect_garbage_rarely() -> None:
    """Keep a short process from walking its imported modules again and again, and at its exit."""
    gc.set_threshold(ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


def _stop_on_signals() -> None:
    """Make a scheduler's SIGTERM, and a closed terminal, stop a command as cleanly as Ctrl-C."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    is_under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    if not is_under_nohup:
        signal.signal(signal.SIGHUP, _stop_on_hangup)


def _stop_on_hangup(number: int, frame: FrameType | None) -> None:
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # The kernel and the shell each send one.
    # The terminal is gone, and an error in writing to it must not cut the saving short.
    for descriptor in (1, 2):
        if stat.S_ISCHR(os.fstat(descriptor).st_mode):
            _discard_output(descriptor)
    signal.raise_signal(signal.SIGTERM)


def _discard_output(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _dispatch(words: list[str]) -> int:
    parser, command_parsers = _build_parsers()
    if "_ARGCOMPLETE" in os.environ:  # The script of `autotune completion` sets this at a Tab.
        from autotune.cli.completers import complete

        complete(parser)
    if not words or words[0].startswith("-"):
        parser.parse_args(words)  # This exits for --help, --version and unknown flags.
        parser.print_help(sys.stderr)
        return BadInput.exit_status
    name, *rest = words
    if name not in COMMANDS:
        raise BadInput(f"{name} is not a command. {suggest(name, COMMANDS)}")
    users_command = None
    if name in TAKE_A_COMMAND and "--" in rest:
        rest, users_command = rest[: rest.index("--")], _after_dashes(rest)
        if name in ("explain", "report") and _are_settings(users_command):
            # Scripts rely on `--` only ending the flags of these two, as in `report -- "$folder"`.
            rest, users_command = [*rest, "--", *users_command], None
    elif name in ("export", "shape") and "--" in rest and not _are_settings(_after_dashes(rest)):
        raise BadInput(
            f"`autotune {name}` takes no command after --. These do: {', '.join(TAKE_A_COMMAND)}."
        )
    # Asking the subcommand's own parser lets flags stand between overrides.
    arguments = command_parsers[name].parse_intermixed_args(rest)
    arguments.command = users_command
    status: int = COMMANDS[name].run(arguments)
    return status


def _after_dashes(words: list[str]) -> list[str]:
    return words[words.index("--") + 1 :]


def _are_settings(words: Sequence[str]) -> bool:
    """Return whether the words are only settings, folders and configs, and so name no program."""
    return bool(words) and all(
        "=" in word or word.endswith((".yaml", ".yml")) or Path(word).is_dir() for word in words
    )


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """Return the program's parser, and each command's by its name."""
    parser = argparse.ArgumentParser(
        prog="autotune",
        description=(
            "Find the fastest way to train a model on a cluster, with a few short real trials."
        ),
        epilog=(
            "Start with `autotune sweep -- YOUR TRAINING COMMAND`. "
            "`autotune COMMAND --help` has examples."
        ),
    )
    parser.add_argument("--version", action="version", version=f"autotune {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary, _, details = (command.__doc__ or "").partition("\n\n")
        command_parser = subparsers.add_parser(
            name,
            help=summary.replace("%", "%%"),
            description=summary,
            epilog=details,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(command_parser)
    return parser, subparsers.choices
