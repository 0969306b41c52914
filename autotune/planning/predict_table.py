"""Predict a whole run table, as `autotune predict` does: by the prior, or with a history."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from autotune.inputs.config.presets import find_presets
from autotune.inputs.history.records import Subject
from autotune.inputs.tables.csv_file import CsvTable
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import read_run_table
from autotune.planning.history import Corrector, describe_lessons, likeliest_runs, note_suspect_runs
from autotune.planning.predict import PredictedRow, predict_as_read, predict_rows
from autotune.planning.unstated import unstated_columns
from autotune.priors.causes import WHOLE_STEPS
from autotune.schema.errors import BadInput
from autotune.schema.tabular import Tabular
from autotune.schema.units import GIB, counted
from autotune.storage.history.read import read_history

ADDED_COLUMNS = (
    "predicted_tokens_per_s_per_device",
    "predicted_allocated_gib",
    "predicted_reserved_gib",
    "fit_probability",
    "predicted_device_gib",
    "predicted_low_tokens_per_s_per_device",
    "predicted_high_tokens_per_s_per_device",
    "problem",
)


@dataclass(frozen=True)
class PredictedTable(Tabular):
    """The result of `autotune predict`."""

    table: CsvTable
    """The table as it was read."""
    rows: list[PredictedRow | BadInput]
    """Each row's prediction, or why it has none."""
    notes: list[str]

    @cached_property
    def speed_intervals(self) -> list[tuple[float, float] | None]:
        """Each row's prediction interval in tokens/s/device, if it has a prediction."""
        return [None if isinstance(row, BadInput) else row.speed_interval() for row in self.rows]

    @property
    def kept_columns(self) -> list[int]:
        """The indices of the table's own columns. Those of an earlier `predict` are replaced."""
        return [index for index, name in enumerate(self.table.columns) if name not in ADDED_COLUMNS]

    @property
    def added_cells(self) -> list[dict[str, float | str]]:
        """Each row's values in ADDED_COLUMNS: either its figures or its `problem`."""
        pairs = zip(self.rows, self.speed_intervals, strict=True)
        return [_added_cells(row, interval) for row, interval in pairs]


def _added_cells(
    row: PredictedRow | BadInput, speed_interval: tuple[float, float] | None
) -> dict[str, float | str]:
    if isinstance(row, BadInput) or speed_interval is None:
        return {"problem": str(row)}
    low_speed, high_speed = speed_interval
    return {
        "predicted_tokens_per_s_per_device": row.tokens_per_s_per_device,
        "predicted_allocated_gib": row.allocated_bytes / GIB,
        "predicted_reserved_gib": row.reserved_bytes / GIB,
        "fit_probability": row.fit_probability,
        "predicted_device_gib": row.device_bytes / GIB,
        "predicted_low_tokens_per_s_per_device": low_speed,
        "predicted_high_tokens_per_s_per_device": high_speed,
    }


def predict_table(
    path: Path, config_dir: Path | None = None, history: Sequence[str] = ()
) -> PredictedTable:
    """Return the prediction of each row, corrected by the runs that `history` names."""
    presets = find_presets(config_dir)
    table, rows = read_run_table(path, presets)
    notes = list(table.notes)
    runs = [row for row in rows if isinstance(row, RunRow)]
    predictions = predict_rows(runs)
    if history:
        problems = dict.fromkeys(row.problem for row in runs)
        past = read_history(history, Subject(list(problems)), note=notes.append, presets=presets)
        corrector = Corrector(likeliest_runs(past))
        predictions = corrected_rows(predictions, past, corrector)
        notes.append(_describe_correction(predictions, past))
        note_suspect_runs(past, notes.append)
        notes += _lesson_notes(predictions, corrector)
    in_order = iter(predictions)
    results = [next(in_order) if isinstance(row, RunRow) else row for row in rows]
    return PredictedTable(table, results, notes)


def corrected_rows(
    predictions: Sequence[PredictedRow], past: Sequence[RunRow], corrector: Corrector | None = None
) -> list[PredictedRow]:
    """Return the prior's predictions, each corrected by the earlier runs that bear on it."""
    corrector = corrector or Corrector(likeliest_runs(past))
    corrected = predict_as_read([predicted.row for predicted in predictions], corrector.estimate)
    never_stated = frozenset.intersection(*map(unstated_columns, past)) if past else frozenset()
    return [
        _over_possible_runs(after, before, never_stated) if after.correction else before
        for before, after in zip(predictions, corrected, strict=True)
    ]


def _over_possible_runs(
    after: PredictedRow, before: PredictedRow, never_stated: frozenset[str]
) -> PredictedRow:
    """Return the corrected prediction with the other runs that its row may still describe.

    A setting that the history leaves unstated too is taken to be the same there. Its effect is
    then part of the correction, and no longer widens the interval.
    """
    if unstated_columns(before.row) <= never_stated:
        return after
    factor = after.tokens_per_s_per_device / before.tokens_per_s_per_device
    speeds = tuple((weight, factor * speed) for weight, speed in before.possible_speeds)
    return replace(after, possible_speeds=speeds)


def _lesson_notes(predictions: Sequence[PredictedRow], corrector: Corrector) -> Iterator[str]:
    """Yield what was learned of each device and framework, at the largest of its clusters."""
    rows = [predicted.row for predicted in predictions if predicted.correction]
    rows.sort(key=lambda row: row.problem.cluster.devices)
    is_one_problem = len({row.problem for row in rows}) == 1
    by_setup = {(row.problem.cluster.device, row.problem.framework.name): row for row in rows}
    for row in by_setup.values():
        lessons = corrector.lessons(row.problem, row.recipe)
        if not is_one_problem:  # The factor on whole steps is that of one problem's own runs.
            lessons = tuple(kept for kept in lessons if WHOLE_STEPS.setting not in kept.cluster)
        if lessons:
            yield describe_lessons(row.problem, lessons)


def _describe_correction(predictions: Sequence[PredictedRow], past: Sequence[RunRow]) -> str:
    measured = counted(sum(row.is_measured for row in past), "measured run")
    corrected = sum(predicted.correction is not None for predicted in predictions)
    message = (
        f"search.history has {measured}, and corrects the predictions of {corrected:,} of "
        f"{counted(len(predictions), 'row')}."
    )
    if corrected < len(predictions):
        message += " The others share neither a device nor a framework with any of those runs."
    return message
