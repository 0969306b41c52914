"""Parse KEY=VALUE words. Hydra's grammar reads every value except paths, names and commands."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Transformer
from hydra.errors import HydraException

from autotune.inputs.config.ambiguous_commas import check_commas
from autotune.schema.errors import BadInput
from autotune.schema.launcher import TEXT_SETTINGS

# These are taken as typed, since the grammar refuses much that a path may hold.
VERBATIM_KEYS = (
    "job.data",
    "job.dataset",
    "job.dataset_columns",
    "job.lengths",
    "job.tokenizer",
    "plan.prices",
    "cluster.disk_path",
    "out",
    "ray.address",
    "search.history",
    "baseline",
    "model.name",
    "model.approximate",
    "cluster.name",
    "trainer.command",
    "trainer.pattern",
    *(f"launcher.{name}" for name in TEXT_SETTINGS),
)
MAX_AXIS_VALUES = 10_000


@dataclass
class Overrides:
    """What a command line changes in the default config."""

    saved: Path | None = None
    """A config file to start from."""
    groups: dict[str, str] = field(default_factory=dict)
    """The choice for each config group that is named, as in model=llama3-8b."""
    values: dict[str, Any] = field(default_factory=dict)
    """The value of each single key that is set, as in job.seq_len=512."""
    found: dict[str, Any] = field(default_factory=dict)
    """The sections that were read from the user's command. Single keys outrank them."""
    former_profiles: bool = False
    """Whether a framework's name stands for the profile that it did in the first release."""
    trains: bool = False
    """Whether the command trains, and so needs the code of a stored sweep's plug-ins."""
    compared: dict[str, Any] = field(default_factory=dict)
    """Those of the values that were each picked from a list, for a plan to compare."""

    def sets_any(self, *prefixes: str) -> bool:
        """Return whether a key that starts with one of the prefixes is set."""
        return any(key.startswith(prefixes) for key in self.values)


def parse_overrides(
    words: Sequence[str], groups: Collection[str], saved: Path | None = None
) -> Overrides:
    """Return the words sorted into choices for the config `groups` and values of single keys."""
    overrides = Overrides(saved=saved)
    for word in words:
        key, equals, text = word.partition("=")
        # Every setting exists already, so Hydra's prefixes for adding one change nothing.
        key = key.lstrip("+")
        if not equals or not key or not text:
            raise BadInput(
                f"'{word}' is not KEY=VALUE, such as job.seq_len=512, "
                "nor a saved config that exists."
            )
        if key in groups:
            overrides.groups[key] = _unquoted(text)
        elif key in VERBATIM_KEYS:
            overrides.values[key] = _verbatim_value(key, text)
        else:
            check_commas(key, text)
            value = _parsed_value(key, text)
            overrides.values[key] = _adapter_value(value) if key == "job.adapter" else value
    return overrides


def _adapter_value(value: Any) -> Any:
    """Return `none` for `full`, which is what fine-tuners call training without an adapter."""
    if isinstance(value, list):
        return [_adapter_value(item) for item in value]
    return "none" if str(value).lower() == "full" else value


def _verbatim_value(key: str, text: str) -> str | None:
    if text == "null":
        return None
    # The outer quotes of a command such as "my python" "train.py" are not a pair.
    if key.startswith(("trainer.command", "launcher.")) and text[0] in text[1:-1]:
        return text
    return _unquoted(text)


def _unquoted(text: str) -> str:
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text


def _parsed_value(key: str, text: str) -> Any:
    """Return the value as Hydra reads it. A sweep, such as 1,2,4 or range(1,9), becomes a list."""
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
        if not override.is_sweep_override():
            return _without_hydra_types(override.value())
        sweep = override.sweep_iterator(Transformer.identity)
        values = [_without_hydra_types(value) for value in islice(sweep, MAX_AXIS_VALUES + 1)]
    except (HydraException, ValueError, TypeError, AssertionError) as error:
        raise BadInput(
            f"{key}={text} cannot be read. Give one value or, for a recipe field, "
            "a list such as 1,2,4 or range(1,9,2)."
        ) from error
    if len(values) > MAX_AXIS_VALUES:
        raise BadInput(f"{key}={text} has more than {MAX_AXIS_VALUES:,} values.")
    return values


def _without_hydra_types(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_hydra_types(item) for item in value]
    if isinstance(value, dict):
        return {key: _without_hydra_types(item) for key, item in value.items()}
    return getattr(value, "text", value)  # Hydra wraps a quoted string in an object
