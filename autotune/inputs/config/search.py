"""Read the `search` section."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from autotune.inputs.config.compose import compose_config
from autotune.inputs.config.overrides import parse_overrides
from autotune.inputs.config.presets import find_presets
from autotune.inputs.config.spelling import from_percent
from autotune.inputs.config.typed import build
from autotune.inputs.files import absolute_path, exists, user_path
from autotune.schema.errors import BadInput
from autotune.schema.request import MLFLOW_PREFIX, SearchSettings

SHARE_KEYS = ("tolerance", "headroom")
SWEEP_ONLY_KEYS = (
    "objective",
    "time_s",
    "gpu_hours",
    "prune",
    "finalists",
    "repeats",
    "concurrency",
    "must_pass",
)


def build_search(section: dict[str, Any]) -> SearchSettings:
    """Return the search's settings, with every path in `search.history` made absolute."""
    values = dict(section)
    if "objective" in values:
        values["objective"] = _objectives(values["objective"])
    values["history"] = [_history_entry(str(path)) for path in _paths(values.get("history"))]
    for key in SHARE_KEYS:
        if key in values:
            values[key] = from_percent(values[key])
    return build(SearchSettings, "search", values)


def load_replay_settings(words: Sequence[str], config_dir: Path | None = None) -> SearchSettings:
    """Return the search settings of a replay, or raise BadInput for a key that it cannot use."""
    presets = find_presets(config_dir)
    # A replay names no winner, so it keeps no headroom unless it is asked to.
    overrides = parse_overrides(["search.headroom=0", *words], presets)
    config = compose_config(overrides, presets, config_dir).config
    for key in (*overrides.groups, *overrides.values):
        section, _, name = key.partition(".")
        if section != "search" or name in SWEEP_ONLY_KEYS:
            raise BadInput(
                f"{key} means nothing to a replay, which seeks the fastest of the runs in a table."
            )
    return build_search(config["search"])


def load_history_setting(words: Sequence[str], config_dir: Path | None = None) -> tuple[str, ...]:
    """Return `search.history` from the settings of `predict`, which takes no other."""
    if not words:
        return ()
    for word in words:
        if word.lstrip("+").partition("=")[0] != "search.history":
            raise BadInput(
                f"{word} means nothing to `predict`, which takes a run table and search.history. "
                "The table's columns state each run."
            )
    return load_replay_settings(words, config_dir).history


def _history_entry(text: str) -> str:
    """Return an entry of `search.history` in a form that means the same from any folder."""
    if "://" in text and not exists(user_path(text)):
        # The address is not quoted, since it may hold a password.
        raise BadInput(
            "search.history takes no address. For an MLflow store, put that in "
            f"MLFLOW_TRACKING_URI, and give search.history={MLFLOW_PREFIX}EXPERIMENT."
        )
    return text if text.startswith(MLFLOW_PREFIX) else absolute_path(text)


def _objectives(given: Any) -> list[Any]:
    if isinstance(given, list):
        return list(dict.fromkeys(map(str, given)))
    return [given]


def _paths(given: Any) -> list[Any]:
    """Return the paths in a value. Commas separate them, unless a file has that very name."""
    if given is None:
        return []
    if isinstance(given, list):
        return given
    if isinstance(given, str) and not exists(user_path(given)):
        return [path.strip() for path in given.strip("[]").split(",") if path]
    return [given]
