"""Add predicted throughput and memory to each row of a run table.

The same CSV comes out, with more columns. If it has measurements, the errors go to stderr.

examples:
  autotune predict runs.csv > predicted.csv
  autotune predict sweeps/mine/runs.csv
"""

import argparse
import csv
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from autotune.cli.arguments import add_config_dir
from autotune.schema.errors import BadInput
from autotune.schema.units import GIB, counted

if TYPE_CHECKING:
    from autotune.planning.predict import PredictedRow

ADDED_COLUMNS = (
    "predicted_tokens_per_s_per_device",
    "predicted_allocated_gib",
    "predicted_reserved_gib",
    "fit_probability",
    "problem",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "table", type=Path, metavar="RUNS.csv", help="a run table, or - for standard input"
    )
    add_config_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    from autotune.planning.predict import predict_table

    table, results = predict_table(arguments.table, arguments.config_dir)
    kept = [
        index for index, column in enumerate(table.columns) if column not in ADDED_COLUMNS
    ]  # of an earlier run
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*(table.header[index] for index in kept), *ADDED_COLUMNS])
    for cells, result in zip(table.rows, results, strict=True):
        writer.writerow([*(cells[index] for index in kept), *_added_cells(result)])

    problems = [
        (line, result)
        for line, result in zip(table.lines, results, strict=True)
        if isinstance(result, BadInput)
    ]
    for note in table.notes:
        print(f"note: {note}", file=sys.stderr)
    print(
        f"Estimated {len(results) - len(problems):,} of {counted(len(results), 'row')}.",
        file=sys.stderr,
    )
    if problems:
        print(
            f"For the others, the problem column says why. Line {problems[0][0]}: {problems[0][1]}",
            file=sys.stderr,
        )
    _print_score([result for result in results if not isinstance(result, BadInput)])
    return 0


def _added_cells(result: "PredictedRow | BadInput") -> list[str]:
    if isinstance(result, BadInput):
        return ["", "", "", "", str(result)]
    figures = (
        result.tokens_per_s_per_device,
        result.allocated_bytes / GIB,
        result.reserved_bytes / GIB,
    )
    return [*(f"{figure:.6g}" for figure in figures), f"{result.fit_probability:.4f}", ""]


def _print_score(priced: Sequence["PredictedRow"]) -> None:
    from autotune.planning.predict import median_error

    lines = [
        f"{name}: median absolute error {score[0]:.1%} over {counted(score[1], 'run')}"
        for name in ("Throughput", "Memory")
        if (
            score := median_error(
                each.speed_ratio if name == "Throughput" else each.memory_ratio for each in priced
            )
        )
    ]
    for status, words in (("ok", "that finished"), ("oom", "that ran out of memory")):
        unfit = [
            each.fit_probability < 0.5
            for each in priced
            if each.row.status == status and "status" in each.row.stated
        ]
        if unfit:
            lines.append(
                f"Predicted not to fit: {sum(unfit):,} of {counted(len(unfit), 'run')} {words}"
            )
    if unread := [
        each.row.unread[0] for each in priced if each.row.unread and each.row.status == "ok"
    ]:
        lines.append(
            f"Not scored: a measurement in {counted(len(unread), 'row')}. {unread[0].removesuffix('.')}"
        )
    for line in lines:
        print(f"{line}.", file=sys.stderr)
