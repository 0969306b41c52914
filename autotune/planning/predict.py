"""Estimate every row of a run table, and score the estimates against what the table measured."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.csv_file import CsvTable
from autotune.inputs.tables.run_row import RunRow
from autotune.inputs.tables.run_table import read_run_table
from autotune.priors.columns import Recipes
from autotune.priors.predict import PriorEstimates, estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem


@dataclass(frozen=True, kw_only=True)
class PredictedRow:
    """A row of a run table with its prediction. The memory is of the rank that the row names."""

    row: RunRow
    tokens_per_s_per_device: float
    allocated_bytes: float
    reserved_bytes: float
    memory_error: float
    memory_use: float
    fit_probability: float

    @property
    def speed_ratio(self) -> float | None:
        """The predicted speed over the measured one, for a run that finished."""
        measured = self.row.tokens_per_s_per_device
        return self.tokens_per_s_per_device / measured if measured and self.row.finished else None

    @property
    def memory_ratio(self) -> float | None:
        """The predicted peak over the measured one, for a run that finished."""
        if not self.row.finished:
            return None
        if self.row.reserved_bytes:
            return self.reserved_bytes / self.row.reserved_bytes
        if self.row.allocated_bytes:
            return self.allocated_bytes / self.row.allocated_bytes
        return None


def predict_table(
    path: Path, config_dir: Path | None = None
) -> tuple[CsvTable, list[PredictedRow | BadInput]]:
    """Return the table as it was read and, for each row, its prediction or why it has none."""
    table, rows = read_run_table(path, find_presets(config_dir))
    predicted = iter(predict_rows([row for row in rows if isinstance(row, RunRow)]))
    return table, [next(predicted) if isinstance(row, RunRow) else row for row in rows]


def predict_rows(rows: Sequence[RunRow]) -> list[PredictedRow]:
    """Return each row with its prediction. The rows of one problem are estimated at once."""
    predicted = {}
    for problem, indices in by_problem(rows):
        estimates = estimate_recipes(problem, Recipes.of([rows[index].recipe for index in indices]))
        for place, index in enumerate(indices):
            predicted[index] = _predicted_row(rows[index], estimates, place)
    return [predicted[index] for index in range(len(rows))]


def by_problem(rows: Sequence[RunRow]) -> list[tuple[Problem, list[int]]]:
    """Return each problem with the indices of its rows."""
    indices = defaultdict(list)
    for index, row in enumerate(rows):
        # Models with equal settings may differ in their profiles, such as in a tower's depth.
        indices[row.problem, row.problem.model.profile].append(index)
    return [(problem, own) for (problem, _), own in indices.items()]


def median_error(ratios: Iterable[float | None]) -> tuple[float, int] | None:
    """Return the median absolute error of the ratios that are known, and how many they are."""
    errors = [abs(ratio - 1) for ratio in ratios if ratio is not None]
    return (statistics.median(errors), len(errors)) if errors else None


def _predicted_row(row: RunRow, estimates: PriorEstimates, place: int) -> PredictedRow:
    if row.first_stage_only:
        allocated_bytes = estimates.first_stage_allocated_bytes
        reserved_bytes = estimates.first_stage_reserved_bytes
    else:
        allocated_bytes = estimates.allocated_bytes
        reserved_bytes = estimates.reserved_bytes
    step_time_s = float(estimates.step_time_s[place])
    return PredictedRow(
        row=row,
        tokens_per_s_per_device=row.problem.tokens_per_s_per_device(step_time_s),
        allocated_bytes=float(allocated_bytes[place]),
        reserved_bytes=float(reserved_bytes[place]),
        memory_error=float(estimates.memory_error[place]),
        memory_use=float(estimates.memory_use[place]),
        fit_probability=float(estimates.fit_probability[place]),
    )
