"""Add predicted throughput and memory to each row of a run table.

The same CSV comes out, with more columns: the speed with its 80% interval, three kinds of peak
memory and the chance of fitting. If it has measurements, the errors go to stderr.

examples:
  autotune predict runs.csv > predicted.csv
  autotune predict sweeps/mine/runs.csv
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_table(parser)
    add_config_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.planning.predict import predict_table

    table, results = predict_table(arguments.table, arguments.config_dir)
    _write_table(table, results)
    for note in table.notes:
        print(f"note: {note}", file=sys.stderr)
    predicted = [result for result in results if not isinstance(result, BadInput)]
    scores = [
        *_errors(predicted),
        *_interval_score(predicted),
        *_fit_scores(predicted),
        *_unscored(predicted),
    ]
    for sentence in (*_coverage(table, results), *scores):
        print(sentence, file=sys.stderr)
    return 0


def _write_table(table: "CsvTable", results: Sequence["PredictedRow | BadInput"]) -> None:
    # The columns that an earlier `predict` added are replaced.
    kept = [index for index, column in enumerate(table.columns) if column not in ADDED_COLUMNS]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*(table.header[index] for index in kept), *ADDED_COLUMNS])
    for cells, result in zip(table.rows, results, strict=True):
        writer.writerow([*(cells[index] for index in kept), *_added_cells(result)])


def _added_cells(result: "PredictedRow | BadInput") -> list[str]:
    """Return a row's cells in the order of ADDED_COLUMNS."""
    if isinstance(result, BadInput):
        return [""] * (len(ADDED_COLUMNS) - 1) + [str(result)]
    low_speed, high_speed = result.speed_interval()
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


def _interval_score(predicted: Sequence["PredictedRow"]) -> Iterator[str]:
    """Yield how many measured speeds lie within their interval."""
    from autotune.priors.uncertainty import INTERVAL

    timed = [result for result in predicted if result.speed_ratio]
    if timed:
        inside = sum(result.is_within_interval() for result in timed)
        yield f"Within the {INTERVAL:.0%} interval: {inside:,} of {counted(len(timed), 'run')}."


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
