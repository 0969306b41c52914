"""A run table has one row for each trial, with its model, job, cluster and recipe."""

import csv
import io
from typing import Any

from autotune.inputs.tables.csv_file import as_text
from autotune.inputs.tables.problem_columns import problem_columns
from autotune.schema.comparable import is_emulated
from autotune.schema.outcome import Outcome
from autotune.schema.result import Standing, SweepResult
from autotune.schema.trial import Trial
from autotune.schema.units import GIB


def run_table(result: SweepResult) -> str:
    """Return the sweep's trials as CSV. It must have at least one."""
    rows = [_row(result, trial) for trial in result.trials]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _cell(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return as_text(value) if isinstance(value, str) else value


def _row(result: SweepResult, trial: Trial) -> dict[str, Any]:
    problem = result.problem_of(trial)
    is_dropped = result.verdict is not None and trial.number in result.verdict.dropped
    return {
        "source": "autotune",
        "group": result.out.resolve().name,
        **problem_columns(problem),
        "dp": problem.dp(trial.recipe),
        **trial.recipe.values,
        "status": "failed" if is_dropped or trial.outcome.of_host else trial.outcome.status,
        **_figure_columns(trial.outcome),
        **_pooling_columns(result.standing_of(trial)),
        "emulated": is_emulated(problem, trial.recipe),
        "notes": f"trial={trial.number}",
    }


def _figure_columns(outcome: Outcome) -> dict[str, Any]:
    figures = outcome.figures
    return {
        "step_time_s": figures.step_time_s if figures else None,
        "tokens_per_s_per_device": figures.tokens_per_s_per_device if figures else None,
        "peak_reserved_gib": figures.peak_bytes / GIB if figures else None,
        "memory_rank": "max" if figures else None,
        "time_evidence": figures.time_evidence if figures else None,
        "memory_evidence": outcome.memory_evidence,
    }


def _pooling_columns(standing: Standing) -> dict[str, Any]:
    """Return how many repeats the speed pools, and its interval. With 0 it is one run."""
    low, high = standing.interval or (None, None)
    return {"repeats": len(standing.repeats), "interval_low": low, "interval_high": high}
