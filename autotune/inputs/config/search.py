"""The `search` section."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.inputs.config.compose import compose_config
from autotune.inputs.config.overrides import parse_overrides
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.spelling import from_percent
from autotune.inputs.config.typed import build
from autotune.inputs.files import exists, user_path
from autotune.schema.errors import BadInput
from autotune.schema.request import SearchSettings

SHARES = ("tolerance", "headroom")
OF_SWEEPS_ONLY = (
    "objective",
    "time_s",
    "prune",
    "finalists",
    "repeats",
    "concurrency",
    "must_pass",
)


def build_search(section: dict[str, Any]) -> SearchSettings:
    values = dict(section)
    if "objective" in values:
        named = values["objective"]
        values["objective"] = (
            list(dict.fromkeys(map(str, named))) if isinstance(named, list) else [named]
        )
    values["history"] = [
        str(user_path(str(path)).absolute()) for path in _paths(values.get("history"))
    ]
    for name in SHARES:
        if name in values:
            values[name] = from_percent(values[name])
    return build(SearchSettings, "search", values)


def _paths(named: Any) -> list[Any]:
    if not isinstance(named, str):
        return named if isinstance(named, list) else [named] * (named is not None)
    return (
        [named]
        if exists(user_path(named))
        else [path.strip() for path in named.strip("[]").split(",") if path]
    )


def load_replay_settings(words: Sequence[str], config_dir: Path | None = None) -> SearchSettings:
    """A replay names no winner, so it keeps no headroom unless it is asked to."""
    presets = find_presets(config_dir)
    overrides = parse_overrides(["search.headroom=0", *words], presets)
    config = compose_config(overrides, presets, config_dir).config
    for key in (*overrides.groups, *overrides.values):
        section, _, name = key.partition(".")
        if section != "search" or name in OF_SWEEPS_ONLY:
            raise BadInput(
                f"{key} means nothing to a replay, which seeks the fastest of the runs in a table."
            )
    return build_search(config["search"])
