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
from typing import TYPE_CHECKING

from autotune.cli.arguments import add_config_dir, add_run_table

if TYPE_CHECKING:
    from autotune.planning.predict_table import PredictedTable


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
    from autotune.api import predict
    from autotune.display.text.scores import score_sentences

    predicted = predict(arguments.table, *arguments.overrides, config_dir=arguments.config_dir)
    _write_table(predicted)
    for note in predicted.notes:
        print(f"note: {note}", file=sys.stderr)
    for sentence in score_sentences(predicted):
        print(sentence, file=sys.stderr)
    return 0


def _write_table(predicted: "PredictedTable") -> None:
    from autotune.planning.predict_table import ADDED_COLUMNS

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    table, kept = predicted.table, predicted.kept_columns
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow([*(table.header[index] for index in kept), *ADDED_COLUMNS])
    for cells, added in zip(table.rows, predicted.added_cells, strict=True):
        texts = [_cell_text(column, added.get(column, "")) for column in ADDED_COLUMNS]
        writer.writerow([*(cells[index] for index in kept), *texts])


def _cell_text(column: str, value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:.4f}" if column == "fit_probability" else f"{value:.6g}"
