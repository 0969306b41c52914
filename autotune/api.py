"""`autotune.plan` and `autotune.sweep`. They take the command line's settings, and print nothing."""

import json
import os
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from autotune.inputs.config.overrides import VERBATIM_KEYS
from autotune.inputs.config.request import load_request, load_requests
from autotune.planning import plan as planning
from autotune.planning.plan import Plan
from autotune.schema.errors import AutotuneError, BadInput, NothingFits
from autotune.schema.observer import Observer
from autotune.schema.result import SweepResult

__all__ = [
    "AutotuneError",
    "BadInput",
    "NothingFits",
    "Observer",
    "Plan",
    "SweepResult",
    "plan",
    "sweep",
]

Settings = str | os.PathLike[str] | Mapping[str, object]
"""One word of the command line, or values by their keys."""


def plan(*settings: Settings, config_dir: str | Path | None = None, **named: object) -> Plan:
    """Rank recipes by the prior alone. Raises BadInput or NothingFits.

    >>> plan("cluster.devices=8", {"recipe.zero": [2, 3]}, model="llama3-8b", cluster="h100").answers[0].recipe
    """
    return planning.plan(load_requests(_words(*settings, named), config_dir=_path(config_dir)))


def sweep(
    *settings: Settings,
    config_dir: str | Path | None = None,
    observer: Observer | None = None,
    **named: object,
) -> SweepResult:
    """Search with real trials, or resume. Ctrl-C returns the trials so far, and `best` is None if none finished.

    Raises BadInput or NothingFits before any trial.
    """
    from autotune.display.report.sweep import write_sweep_report
    from autotune.tuning.runners.ray.discovery import ray_gpu_node
    from autotune.tuning.sweep import sweep  # a plan has no use for Optuna's storage

    words = _words(*settings, named)
    request = load_request(
        words, config_dir=_path(config_dir), for_sweep=True, find_ray_node=ray_gpu_node
    )
    return sweep(request, observer, write_sweep_report)


def _path(folder: str | Path | None) -> Path | None:
    return None if folder is None else Path(folder)


def _words(*settings: Settings) -> list[str]:
    words: list[str] = []
    for each in settings:
        if not isinstance(each, str | os.PathLike | Mapping):
            raise BadInput(
                f"{each!r} is not a setting. Give 'KEY=VALUE', a path, or a dict of values by their keys."
            )
        words += _overrides(each) if isinstance(each, Mapping) else [os.fspath(each)]
    return words


def _overrides(values: Mapping[str, object], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if isinstance(value, Mapping):
            yield from _overrides(value, f"{key}.")
        elif key == "trainer.command" and isinstance(value, list | tuple):
            yield f"{key}={shlex.join(map(str, value))}"
        elif isinstance(value, list | tuple | range):
            is_verbatim = key in VERBATIM_KEYS or "." not in key
            items = ",".join(_text(item, quoted=not is_verbatim) for item in value)
            # In brackets, [16, 384] cannot be taken for 16,384. A list of one is its value.
            yield f"{key}={items}" if is_verbatim or len(value) < 2 else f"{key}=[{items}]"
        else:
            yield f"{key}={_text(value, quoted=key.startswith('recipe.extra.'))}"


def _text(value: object, *, quoted: bool) -> str:
    """Unless it is quoted, a string is read as on the command line."""
    if value is None or isinstance(value, bool):
        return json.dumps(value)
    return (
        QuotedString(value, Quote.single).with_quotes()
        if quoted and isinstance(value, str)
        else str(value)
    )
