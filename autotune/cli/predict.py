"""Add predicted throughput and memory to each row of a run table.

The same CSV comes out, with more columns: the speed with its 80% interval, three kinds of peak
memory and the chance of fitting. If it has measurements, the errors go to stderr.

examples:
  autotune predict runs.csv > predicted.csv
  autotune predict sweeps/mine/runs.csv
  autotune predict runs.csv search.history=ours.csv      corrected by your own runs
"""

import argparse
import csv
import io
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from autotune.cli.arguments import add_config_dir, add_run_table
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB, counted

if TYPE_CHECKING:
    from autotune.inputs.tables.csv_file import CsvTable
    from autotune.planning.predict import PredictedRow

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

Interval = tuple[float, float]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_table(parser)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="search.history=RUNS",
        help="earlier runs that correct the predictions",
    )
    add_config_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.inputs.config.search import load_history_setting
    from autotune.planning.predict_table import predict_table

    history = load_history_setting(arguments.overrides, arguments.config_dir)
    predicted_table = predict_table(arguments.table, arguments.config_dir, history)
    table, results = predicted_table.table, predicted_table.rows
    predicted = [result for result in results if not isinstance(result, BadInput)]
    intervals = [result.speed_interval() for result in predicted]
    _write_table(table, results, iter(intervals))
    for note in predicted_table.notes:
        print(f"note: {note}", file=sys.stderr)
    scores = [
        *_errors(predicted),
        *_interval_score(predicted, intervals),
        *_fit_scores(predicted),
        *_unscored(predicted),
    ]
    for sentence in (*_coverage(table, results), *scores):
        print(sentence, file=sys.stderr)
    return 0


def _write_table(
    table: "CsvTable", results: Sequence["PredictedRow | BadInput"], intervals: Iterator[Interval]
) -> None:
    """Write the table. There is an interval for each row that has a prediction."""
    # The columns that an earlier `predict` added are replaced.
    kept = [index for index, column in enumerate(table.columns) if column not in ADDED_COLUMNS]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*(table.header[index] for index in kept), *ADDED_COLUMNS])
    for cells, result in zip(table.rows, results, strict=True):
        if isinstance(result, BadInput):
            added = [""] * (len(ADDED_COLUMNS) - 1) + [str(result)]
        else:
            added = _added_cells(result, next(intervals))
        writer.writerow([*(cells[index] for index in kept), *added])


def _added_cells(result: "PredictedRow", interval: Interval) -> list[str]:
    """Return a row's cells in the order of ADDED_COLUMNS."""
    low_speed, high_speed = interval
    return [
        f"{result.tokens_per_s_per_device:.6g}",
        f"{result.allocated_bytes / GIB:.6g}",
        f"{result.reserved_bytes / GIB:.6g}",
        f"{result.fit_probability:.4f}",
        f"{result.device_bytes / GIB:.6g}",
        f"{low_speed:.6g}",
        f"{high_speed:.6g}",
        "",
    ]


def _coverage(table: "CsvTable", results: Sequence["PredictedRow | BadInput"]) -> Iterator[str]:
    """Yield how many rows were estimated, and why the first of the others was not."""
    problems = [
        f"Line {line}: {result}"
        for line, result in zip(table.lines, results, strict=True)
        if isinstance(result, BadInput)
    ]
    yield f"Estimated {len(results) - len(problems):,} of {counted(len(results), 'row')}."
    if problems:
        yield f"For the others, the problem column says why. {problems[0]}"


def _errors(predicted: Sequence["PredictedRow"]) -> Iterator[str]:
    """Yield the median errors against the table's measurements."""
    from autotune.planning.predict import median_error

    scores = {
        "Throughput": median_error(result.speed_ratio for result in predicted),
        "Memory": median_error(result.memory_ratio for result in predicted),
    }
    for name, score in scores.items():
        if score:
            error, runs = score
            yield f"{name}: median absolute error {error:.1%} over {counted(runs, 'run')}."


def _interval_score(
    predicted: Sequence["PredictedRow"], intervals: Sequence[Interval]
) -> Iterator[str]:
    """Yield how many measured speeds lie within their interval."""
    from autotune.priors.uncertainty import INTERVAL

    within = [
        result.is_within(interval)
        for result, interval in zip(predicted, intervals, strict=True)
        if result.speed_ratio
    ]
    if within:
        runs = counted(len(within), "run")
        yield f"Within the {INTERVAL:.0%} interval: {sum(within):,} of {runs}."


def _fit_scores(predicted: Sequence["PredictedRow"]) -> Iterator[str]:
    """Yield how many runs of each stated status were predicted not to fit."""
    with_status = [result for result in predicted if "status" in result.row.stated]
    for status, ending in (("ok", "finished"), ("oom", "ran out of memory")):
        runs = [result for result in with_status if result.row.status == status]
        if runs:
            too_large = sum(result.fit_probability < 0.5 for result in runs)
            total = counted(len(runs), "run")
            yield f"Predicted not to fit: {too_large:,} of {total} that {ending}."


def _unscored(predicted: Sequence["PredictedRow"]) -> Iterator[str]:
    """Yield how many finished runs have an unreadable measurement, and the first one's reason."""
    finished = [result.row for result in predicted if result.row.status == "ok"]
    reasons = [row.unread[0] for row in finished if row.unread]
    if reasons:
        rows = counted(len(reasons), "row")
        yield f"Not scored: a measurement in {rows}. {reasons[0].removesuffix('.')}."
