"""Command-line words as keys and values. Hydra's grammar reads the values, but for paths and hub ids."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.errors import HydraException

from autotune.inputs.config.thousands import check_not_one_number
from autotune.schema.errors import BadInput

# Taken as typed, since the grammar refuses much that a path may hold.
VERBATIM_KEYS = (
    *(
        "job.data",
        "job.lengths",
        "cluster.disk_path",
        "out",
        "ray.address",
        "search.history",
        "baseline",
    ),
    *("model.name", "model.approximate", "cluster.name", "trainer.command", "trainer.pattern"),
)
MAX_AXIS_VALUES = 10_000


@dataclass
class Overrides:
    saved: Path | None = None  # a config file to start from
    groups: dict[str, str] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)


def parse_overrides(
    words: Sequence[str], groups: Collection[str], saved: Path | None = None
) -> Overrides:
    overrides = Overrides(saved=saved)
    for word in words:
        key, equals, text = word.partition("=")
        key = key.lstrip(
            "+"
        )  # every setting exists already, so Hydra's prefixes for adding one change nothing
        if not equals or not key or not text:
            raise BadInput(
                f"'{word}' is not KEY=VALUE, such as job.seq_len=512, nor a saved config that exists."
            )
        if key in groups:
            overrides.groups[key] = _unquoted(text)
        elif key == "trainer.command":  # its quotes are its own
            overrides.values[key] = None if text == "null" else _unquoted_whole(text)
        elif key in VERBATIM_KEYS:
            overrides.values[key] = None if text == "null" else _unquoted(text)
        else:
            check_not_one_number(key, text)
            overrides.values[key] = _value(key, text)
    return overrides


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _unquoted_whole(text: str) -> str:
    return text if text[0] in text[1:-1] else _unquoted(text)


def _value(key: str, text: str) -> Any:
    """A sweep becomes a list."""
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if not override.is_sweep_override():
            return _plain(override.value())
        values = [
            _plain(value)
            for value in islice(override.sweep_iterator(Transformer.identity), MAX_AXIS_VALUES + 1)
        ]
    except (HydraException, ValueError, TypeError, AssertionError) as error:
        raise BadInput(
            f"{key}={text} cannot be read. Give one value or, for a recipe field, a list such as 1,2,4 or range(1,9,2)."
        ) from error
    if len(values) > MAX_AXIS_VALUES:
        raise BadInput(f"{key}={text} has more than {MAX_AXIS_VALUES:,} values.")
    return values


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return getattr(value, "text", value)  # a quoted string
