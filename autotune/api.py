"""These functions take the command line's settings, and print nothing."""

import json
import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

from autotune.inputs.commands.request import load_plan_requests
from autotune.inputs.config.overrides import VERBATIM_KEYS
from autotune.inputs.config.search import load_history_setting
from autotune.planning import plan as planning
from autotune.planning.plan import Plan
from autotune.planning.predict_table import PredictedTable, predict_table
from autotune.schema.errors import AutotuneError, BadInput, NothingFits
from autotune.schema.handouts import Asked, Told
from autotune.schema.observer import Observer
from autotune.schema.result import SweepResult

__all__ = [
    "Asked",
    "AutotuneError",
    "BadInput",
    "NothingFits",
    "Observer",
    "Plan",
    "PredictedTable",
    "SweepResult",
    "Told",
    "ask",
    "plan",
    "predict",
    "sweep",
    "tell",
]

Settings = str | os.PathLike[str] | Mapping[str, object]
"""A setting is one word of the command line, or a mapping of values by their keys."""


def plan(*settings: Settings, config_dir: str | Path | None = None, **named: object) -> Plan:
    """Rank recipes by the prior alone. Raise BadInput or NothingFits if there is none to rank.

    >>> found = plan("cluster.devices=8", {"recipe.zero": [2, 3]}, model="gpt2", cluster="h100")
    >>> found.answers[0].recipe
    """
    words, command = _settings_and_command(settings, named)
    return planning.plan(load_plan_requests(words, command, _path(config_dir)))


def predict(
    table: str | os.PathLike[str], *settings: Settings, config_dir: str | Path | None = None
) -> PredictedTable:
    """Predict each row of a run table. The only setting is `search.history`.

    >>> predict("runs.csv", "search.history=ours.csv").rows[0].tokens_per_s_per_device
    """
    history = load_history_setting(_words(*settings), _path(config_dir))
    return predict_table(Path(table), _path(config_dir), history)


def sweep(
    *settings: Settings,
    config_dir: str | Path | None = None,
    observer: Observer | None = None,
    **named: object,
) -> SweepResult:
    """Search for the fastest recipe with real trials, or resume such a search.

    The words after a "--" are the user's own training command, as on the command line.

    Ctrl-C returns the trials so far, and the result's `best` is None if none finished. BadInput
    and NothingFits are raised before any trial.
    """
    # These imports wait until here, since a plan has no use for Optuna's storage.
    from autotune.display.report.sweep import write_sweep_report
    from autotune.tuning.command_request import load_sweep_request
    from autotune.tuning.sweep import sweep

    started_s = time.monotonic()
    words, command = _settings_and_command(settings, named)
    request = load_sweep_request(words, command, _path(config_dir), observer or Observer())
    return sweep(request, observer, write_sweep_report, started_s)


def ask(
    *settings: Settings,
    config_dir: str | Path | None = None,
    observer: Observer | None = None,
    **named: object,
) -> Asked:
    """Hand out the next trial of the sweep with these settings, and run nothing.

    >>> asked = ask("model=llama3-8b", "cluster=h100")
    >>> asked.number, asked.command
    """
    from autotune.display.report.sweep import write_sweep_report
    from autotune.tuning.handout.ask import ask

    words, command = _settings_and_command(settings, named)
    return ask(words, command, _path(config_dir), observer or Observer(), write_sweep_report)


def tell(
    sweep: str | os.PathLike[str],
    number: int,
    log: str | os.PathLike[str],
    *,
    ended: bool = False,
    observer: Observer | None = None,
) -> Told:
    """Record a trial that `ask` handed out, from the file that holds its output.

    `ended` says that the run is over, though its log does not show that. BadInput leaves the trial
    open. While this runs, the process's working folder is the one in which the trial was asked for.
    """
    from autotune.display.report.sweep import write_sweep_report
    from autotune.tuning.handout.tell import tell

    observer = observer or Observer()
    return tell(Path(sweep), number, os.fspath(log), observer, write_sweep_report, has_ended=ended)


def _settings_and_command(
    settings: Sequence[Settings], named: Mapping[str, object]
) -> tuple[list[str], list[str] | None]:
    """Return the words before "--" with the named settings, and the user's command after it."""
    if "--" not in settings:
        return _words(*settings, named), None
    index = settings.index("--")
    return _words(*settings[:index], named), _words(*settings[index + 1 :])


def _path(folder: str | Path | None) -> Path | None:
    return None if folder is None else Path(folder)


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
        elif key == "trainer.command" and isinstance(value, list | tuple):
            yield f"{key}={shlex.join(map(str, value))}"
        elif isinstance(value, list | tuple | range):
            yield f"{key}={_list_text(key, value)}"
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
