"""Turn the settings of a Python call into the words of a command line."""

import json
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from numbers import Number
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from autotune.inputs.config.overrides import VERBATIM_KEYS
from autotune.schema.errors import BadInput

AnyPath = str | os.PathLike[str]
Settings = AnyPath | Mapping[str, object]
"""A setting is one word of the command line, or a mapping of values by their keys."""


def words_and_command(
    settings: Sequence[Settings], named: Mapping[str, object]
) -> tuple[list[str], list[str] | None]:
    """Return the words before "--" with the named settings, and the user's command after it."""
    if "--" not in settings:
        return _words(*settings, named), None
    index = settings.index("--")
    return _words(*settings[:index], named), [*map(_command_word, settings[index + 1 :])]


def words_alone(settings: Sequence[Settings], named: Mapping[str, object]) -> list[str]:
    """Return the words for a function that takes no training command."""
    words, command = words_and_command(settings, named)
    if command is not None:
        raise BadInput(
            "Only sweep, plan, ask, explain and report take a command after --. "
            "Describe the job with settings, such as model= and cluster=."
        )
    return words


def optional_path(path: AnyPath | None) -> Path | None:
    """Return the path as a `Path`, if there is one."""
    return None if path is None else Path(path)


def _command_word(word: object) -> str:
    if isinstance(word, str | os.PathLike):
        return os.fspath(word)
    if isinstance(word, Number):
        return str(word)
    raise BadInput(
        f'{word!r} follows "--", where each argument is one word of your command. '
        'Put settings before "--", and unpack a list of words with *.'
    )


def _words(*settings: Settings) -> list[str]:
    """Return the settings as the words of a command line."""
    words: list[str] = []
    for setting in settings:
        if isinstance(setting, Mapping):
            words += _overrides(setting)
        elif isinstance(setting, str | os.PathLike):
            words.append(os.fspath(setting))
        else:
            raise BadInput(
                f"{setting!r} is not a setting. "
                "Give 'KEY=VALUE', a path, or a dict of values by their keys."
            )
    return words


def _overrides(values: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    """Yield a `KEY=VALUE` word for each value. Nested mappings give dotted keys."""
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _overrides(value, f"{key}.")
        elif len(getattr(value, "shape", ())) > 1:  # such as a DataFrame, or a loaded dataset
            raise BadInput(
                f"{key} cannot take a table in memory ({type(value).__name__}). "
                "Save it to a file, and give that file's path."
            )
        elif key == "trainer.command" and isinstance(value, list | tuple):
            yield f"{key}={shlex.join(map(str, value))}"
        elif isinstance(value, Iterable) and not isinstance(value, str):
            yield f"{key}={_list_text(key, list(value))}"
        else:
            yield f"{key}={_value_text(value, quoted=key.startswith('recipe.extra.'))}"


def _list_text(key: str, values: Sequence[object]) -> str:
    is_verbatim = key in VERBATIM_KEYS or "." not in key
    items = ",".join(_value_text(value, quoted=not is_verbatim) for value in values)
    if is_verbatim or len(values) < 2:  # A list of one is its value.
        return items
    return f"[{items}]"  # In brackets, [16, 384] cannot be taken for 16,384.


def _value_text(value: object, *, quoted: bool) -> str:
    """Return a value as it is typed. A string that is not quoted is read as on the command line."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    if quoted and isinstance(value, str):
        return QuotedString(value, Quote.single).with_quotes()
    return str(value)
