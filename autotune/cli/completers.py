"""Answer a shell that asks how the word under its cursor may go on.

This runs at every Tab, so it imports neither Hydra nor NumPy.
"""

import argparse
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from argcomplete.completers import BaseCompleter, FilesCompleter
from argcomplete.finders import CompletionFinder
from argcomplete.lexers import split_line

from autotune.frameworks import TARGET_NAMES
from autotune.inputs.config.key_values import KEYS_OF_PATHS, settable_keys, values_of
from autotune.inputs.config.keys import TECHNIQUE_KEYS
from autotune.inputs.config.plugin_files import available_plugins
from autotune.inputs.config.presets import Presets, find_presets
from autotune.schema.errors import BadInput

GROUPS_THAT_TAKE_PATHS = "model", "cluster"
# A list's last item follows a comma, a bracket or a plus. A device may follow a count: 8xh100.
BEFORE_THE_LAST_ITEM = re.compile(r"(.*[,\[+])?")
BEFORE_THE_LAST_DEVICE = re.compile(r"(.*[,\[+])?(\d+x)?")


def complete(parser: argparse.ArgumentParser) -> None:
    """Write the completions for the shell, and end the process."""
    _, _, _, earlier_words, _ = split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))
    if "--" in earlier_words:  # Our flags and settings mean nothing in the user's own command.
        parser = argparse.ArgumentParser(add_help=False)
        parser.add_argument("command", nargs=argparse.REMAINDER)
    IntermixedFinder()(parser, always_complete_options=False, default_completer=ArgumentCompleter())


class IntermixedFinder(CompletionFinder):
    """This goes on completing settings after a flag, where argparse takes them to have ended."""

    def collect_completions(
        self,
        active_parsers: list[argparse.ArgumentParser],
        parsed_args: argparse.Namespace,
        cword_prefix: str,
    ) -> list[str]:
        """Return argcomplete's own candidates, or else the settings that start with the prefix."""
        completions = super().collect_completions(active_parsers, parsed_args, cword_prefix)
        last = self.visited_positionals[-1]
        if completions or not isinstance(last, argparse.Action) or last.dest != "overrides":
            return completions
        candidates = ArgumentCompleter()(prefix=cword_prefix, action=last, parsed_args=parsed_args)
        return [candidate for candidate in candidates if candidate.startswith(cword_prefix)]


class ArgumentCompleter(BaseCompleter):
    """This completes the value of any argument that has no fixed choices."""

    def __call__(
        self, *, prefix: str, action: argparse.Action, parsed_args: argparse.Namespace, **_: Any
    ) -> Iterable[str]:
        """Return the candidates. Those that do not start with the prefix are dropped later."""
        if action.dest == "overrides":
            presets = _presets(parsed_args.config_dir)
            if "=" in prefix:
                return _settings(prefix, presets, parsed_args.config_dir)
            # A command that takes only some keys says so in its usage, as in search.KEY=VALUE.
            common_start = str(action.metavar).partition("=")[0].removesuffix("KEY")
            return _keys(prefix, common_start, presets) or _paths(prefix)
        if action.dest == "group":
            return list(_presets(parsed_args.config_dir))
        if action.dest == "to":
            return TARGET_NAMES
        return [] if action.type is int else _paths(prefix)


def _presets(config_dir: Path | None) -> Presets:
    try:
        return find_presets(config_dir.expanduser() if config_dir else None)
    except BadInput:  # The command will say what is wrong with the folder.
        return find_presets()


def _keys(prefix: str, common_start: str, presets: Presets) -> list[str]:
    """Return the groups and keys. Until the section is clear, its name stands for its keys."""
    names = [f"{name}=" for name in (*presets, *settable_keys()) if name.startswith(common_start)]
    matches = [name for name in names if name.startswith(prefix)]
    stems = {"".join(name.partition(".")[:2]) for name in matches}
    return sorted(stems) if len(stems) > 1 else matches


def _settings(prefix: str, presets: Presets, config_dir: Path | None) -> list[str]:
    """Return the whole word, with each value that its last item may be."""
    typed_key, _, text = prefix.partition("=")
    key = typed_key.lstrip("+")
    if key in KEYS_OF_PATHS and (paths := _paths(text)):  # A file's name may hold a comma or plus.
        return [f"{typed_key}={value}" for value in (*values_of(key), *paths)]
    pattern = BEFORE_THE_LAST_DEVICE if key == "cluster" else BEFORE_THE_LAST_ITEM
    item = pattern.sub("", text, count=1)
    before = text.removesuffix(item)

    listed = before.lstrip("[").split(",")
    known = presets[key] if key in presets else values_of(key)
    if key in TECHNIQUE_KEYS:
        known = ["null", *available_plugins(config_dir.expanduser() if config_dir else None)]
    values = [value for value in known if value.startswith(item) and value not in listed]
    if key in KEYS_OF_PATHS or (key in GROUPS_THAT_TAKE_PATHS and not values):
        values += _paths(item)
    return [f"{typed_key}={before}{value}" for value in values]


def _paths(prefix: str) -> list[str]:
    return FilesCompleter()(prefix)
