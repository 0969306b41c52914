"""Find what a Trainer's command states, in its flags, its config file and Accelerate's."""

import os
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from autotune.frameworks.transformers.keys import TRANSFORMERS, TRL, Key, Tool
from autotune.inputs.commands.documents import read_config
from autotune.inputs.commands.words import (
    SWITCHES_BY_LAUNCHER,
    UserCommand,
    flag_spans,
    flag_values,
    is_flag,
    typed_value,
    typed_values,
)
from autotune.inputs.files import exists, user_path
from autotune.inputs.shell.unresolved import is_unresolved
from autotune.inputs.suffixes import TRAINER_CONFIG_SUFFIXES
from autotune.schema.reports import Origin


class Stated:
    """This holds the keys that the user wrote. The command line outranks the file.

    Attributes:
        config_path: The tool's config file, as the command names it.
        in_file: The values in that file.
        on_command_line: The values in the command's flags, or in its KEY=VALUE words.
        accelerate_path: The config file of `accelerate launch`, if it has one.
        accelerate: The values in that file.
        launcher_flags: The flags that reach the launcher.
    """

    def __init__(self, command: UserCommand, tool: Tool, origin: Origin | None = None) -> None:
        """`origin` says what the script's parser read, if a run has shown that."""
        self.tool = tool
        self.config_path = _config_path(command, tool, origin or Origin())
        self.in_file = read_config(user_path(self.config_path)) if self.config_path else {}
        self.on_command_line = _resolved_flags(command.arguments, _switches_of(tool))
        for name, value in list(self.on_command_line.items()):
            if name.startswith("no_") and value is True:
                self.on_command_line[name.removeprefix("no_")] = False
                del self.on_command_line[name]
        if tool.overrides == "key=value":
            pairs = (word.partition("=") for word in command.arguments if not is_flag(word))
            self.on_command_line |= {key: typed_value(text) for key, sign, text in pairs if sign}

        # TRL and Axolotl hand the keys that they do not know to the launcher.
        is_own_launcher = command.launcher is None and tool.name in ("trl", "axolotl")
        switches = SWITCHES_BY_LAUNCHER.get(command.launcher or "", set())
        self.launcher_flags = (
            self.values if is_own_launcher else _resolved_flags(command.launcher_options, switches)
        )
        self.accelerate_path = self._accelerate_path(command)
        path = self.accelerate_path
        self.accelerate = read_config(user_path(path)) if path else {}

    @property
    def values(self) -> dict[str, Any]:
        """Every key that is stated with a value."""
        values = self.in_file | self.on_command_line
        return {name: value for name, value in values.items() if value is not None and name}

    def key_for(self, setting: str) -> Key | None:
        """Return the one of the setting's keys that the user states, if any."""
        key = self.tool.keys.get(setting)
        candidates = key.with_older if key else []
        if setting == "attn_implementation":  # A back end's switch that is off chooses nothing.
            candidates = [candidate for candidate in candidates if self.values.get(candidate.name)]
        return next((candidate for candidate in candidates if candidate.name in self.values), None)

    def setting(self, setting: str) -> Any:
        """Return a setting's value in our terms, or the tool's default. None if it has no key."""
        key = self.key_for(setting)
        if key:
            return key.meaning_of(self.values[key.name])
        return self.tool.keys[setting].default if setting in self.tool.keys else None

    def _accelerate_path(self, command: UserCommand) -> str | None:
        named = self.launcher_flags.get("config_file") or self.values.get("accelerate_config")
        if named:
            # TRL also takes the name of a config that it ships.
            is_file = command.launcher == "accelerate" or exists(user_path(str(named)))
            return str(named) if is_file else None
        if command.launcher != "accelerate" and command.name not in ("trl", "axolotl"):
            return None
        default = _default_accelerate_config({**os.environ, **command.environment})
        return str(default) if exists(default) else None


def _resolved_flags(words: Sequence[str], switches: set[str]) -> dict[str, Any]:
    """Return the flags, without those whose values only a run of their shell script could tell.

    An unknown word after a value or after one of the `switches` is taken for more flags.
    """
    flags = {}
    for name, texts in flag_values(words).items():
        resolved = list(takewhile(lambda text: not is_unresolved(text), texts))
        if resolved or not texts or name in switches:
            flags[name] = typed_values(resolved)
    return flags


def _switches_of(tool: Tool) -> set[str]:
    """Return the tool's keys that are true or false."""
    return {
        key.name
        for newest in tool.keys.values()
        for key in newest.with_older
        if isinstance(key.spelled(newest.default), bool)
    }


def _config_path(command: UserCommand, tool: Tool, origin: Origin) -> str | None:
    """Return the word that names the tool's config file."""
    if origin.file:
        parsed = Path(origin.file).resolve()
        return next((word for word in command.arguments if Path(word).resolve() == parsed), None)
    word = _likely_config_path(command, tool)
    if not (word and origin.keys and tool in (TRANSFORMERS, TRL)):
        return word
    # The parser took flags. TRL's fills them in from a file, but a script may have its own.
    if "config" in origin.keys or read_config(user_path(word)).keys().isdisjoint(origin.keys):
        return None
    return word


def _likely_config_path(command: UserCommand, tool: Tool) -> str | None:
    for word in flag_values(command.arguments).get("config", [])[:1]:
        # TRL reads the file as YAML, whatever its name.
        if tool.name == "trl" or word.lower().endswith(TRAINER_CONFIG_SUFFIXES):
            return word
    positional = list(command.arguments)
    for _, span in reversed(flag_spans(command.arguments)):
        del positional[span]
    for word in positional:
        if word.lower().endswith(TRAINER_CONFIG_SUFFIXES) and "=" not in word and "://" not in word:
            return word
    return None


def _default_accelerate_config(environment: dict[str, str]) -> Path:
    cache = Path(environment.get("XDG_CACHE_HOME", "~/.cache"), "huggingface")
    return user_path(environment.get("HF_HOME", str(cache))) / "accelerate/default_config.yaml"
