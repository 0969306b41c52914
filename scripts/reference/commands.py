"""The commands and their arguments, read from their parsers."""

import argparse
from typing import NamedTuple

from autotune.cli.main import COMMANDS


class Argument(NamedTuple):
    """A flag or a positional argument."""

    usage: str
    help: str


class Command(NamedTuple):
    """A subcommand of `autotune`."""

    usage: str
    summary: str
    arguments: list[Argument]
    """Those that no earlier command has, so that each is described once."""


def commands() -> list[Command]:
    """Return every command, in the order of `autotune --help`."""
    found = []
    described: set[Argument] = set()
    for name, module in COMMANDS.items():
        parser = argparse.ArgumentParser(add_help=False)
        module.add_arguments(parser)
        # argparse has no public list of arguments, and its own layout varies between releases.
        actions = parser._actions
        arguments = [Argument(_usage(action), action.help) for action in actions]
        found.append(
            Command(
                usage=" ".join(["autotune", name, *map(_in_synopsis, actions)]),
                summary=module.__doc__.partition("\n\n")[0],
                arguments=[argument for argument in arguments if argument not in described],
            )
        )
        described.update(arguments)
    return found


def _usage(action: argparse.Action) -> str:
    words = list(action.option_strings)
    if action.nargs != 0:
        words.append(action.metavar or action.dest.upper())
    if action.nargs == "*":
        words.append("...")
    return " ".join(words)


def _in_synopsis(action: argparse.Action) -> str:
    if action.option_strings or action.nargs in ("?", "*"):
        return f"[{_usage(action)}]"
    return _usage(action)
