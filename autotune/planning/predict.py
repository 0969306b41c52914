"""Price every row of a run table, and score the prices against what the table measured."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.config.presets import find_presets
from autotune.inputs.tables.csv_file import CsvTable
from autotune.inputs.tables.run_table import RunRow, read_run_table
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem


@dataclass(frozen=True, kw_only=True)
class PredictedRow:
    """Memory is of the same rank as the row's own."""

    row: RunRow
    tokens_per_s_per_device: float
    allocated_bytes: float
    reserved_bytes: float
    memory_error: float
    fullness: float
    fit_probability: float

    @property
    def speed_ratio(self) -> float | None:
        """Predicted over measured, for a run that finished."""
        measured = self.row.tokens_per_s_per_device
        return self.tokens_per_s_per_device / measured if measured and self.row.finished else None

    @property
    def memory_ratio(self) -> float | None:
        if not self.row.finished:
            return None
        if self.row.reserved_bytes:
            return self.reserved_bytes / self.row.reserved_bytes
        return self.allocated_bytes / self.row.allocated_bytes if self.row.allocated_bytes else None


def predict_table(
    path: Path, config_dir: Path | None = None
) -> tuple[CsvTable, list[PredictedRow | BadInput]]:
    """For each row its price, or why it has none."""
    table, rows = read_run_table(path, find_presets(config_dir))
    priced = iter(predict_rows([row for row in rows if isinstance(row, RunRow)]))
    return table, [next(priced) if isinstance(row, RunRow) else row for row in rows]


def by_problem(rows: Sequence[RunRow]) -> dict[Problem, list[int]]:
    places = defaultdict(list)
    for place, row in enumerate(rows):
        places[row.problem].append(place)
    return places


def predict_rows(rows: Sequence[RunRow]) -> list[PredictedRow]:
    priced = {}
    for problem, places in by_problem(rows).items():
        estimates = estimate_recipes(problem, Recipes.of([rows[place].recipe for place in places]))
        for index, place in enumerate(places):
            first = rows[place].first_stage_only
            priced[place] = PredictedRow(
                row=rows[place],
                tokens_per_s_per_device=problem.tokens_per_s_per_device(
                    float(estimates.step_time_s[index])
                ),
                allocated_bytes=float(
                    (estimates.first_stage_allocated_bytes if first else estimates.allocated_bytes)[
                        index
                    ]
                ),
                reserved_bytes=float(
                    (estimates.first_stage_reserved_bytes if first else estimates.reserved_bytes)[
                        index
                    ]
                ),
                memory_error=float(estimates.memory_error[index]),
                fullness=float(estimates.fullness[index]),
                fit_probability=float(estimates.fit_probability[index]),
            )
    return [priced[place] for place in range(len(rows))]


def median_error(ratios: Iterable[float | None]) -> tuple[float, int] | None:
    """The median absolute error of those that were measured, and how many they are."""
    errors = [abs(ratio - 1) for ratio in ratios if ratio is not None]
    return (statistics.median(errors), len(errors)) if errors else None
