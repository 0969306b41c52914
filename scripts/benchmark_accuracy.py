"""Print the prior's error on a folder of run tables, with their labels hidden.

    .venv/bin/python scripts/benchmark_accuracy.py RUN_TABLES

The first table is the shipped prior's. The second has its runs of hybrids alone. In the third, each
framework is left out of the fit and estimated as `generic`.
"""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from benchmark_common import new_parser, print_header, print_row

from autotune.planning.predict import PredictedRow, median_error, predict_rows
from autotune.priors.uncertainty import uncertainty_of
from fitting.generic import GenericFit
from fitting.overheads import TrainingSet
from fitting.runs import PublishedRun, read_runs, with_framework

ACCURACY_COLUMNS = ("Throughput (runs)", "Memory (runs)", "In the interval")


def error_cell(ratios: Iterable[float | None]) -> str:
    """Return the median absolute error, with the number of runs in brackets."""
    result = median_error(ratios)
    return f"{result[0]:.1%} ({result[1]:,})" if result else "-"


def coverage(estimates: Sequence[PredictedRow]) -> float | None:
    """Return the share of measured speeds that lie in their 80% interval, if any was measured."""
    inside = []
    for estimate in estimates:
        if estimate.speed_ratio:
            row = estimate.row
            uncertainty = uncertainty_of(row.problem, row.recipe)
            low, high = uncertainty.interval(estimate.tokens_per_s_per_device)
            inside.append(low <= row.tokens_per_s_per_device <= high)
    return statistics.mean(inside) if inside else None


def accuracy_cells(estimates: Sequence[PredictedRow]) -> list[str]:
    """Return the cells of ACCURACY_COLUMNS."""
    covered = coverage(estimates)
    return [
        error_cell(estimate.speed_ratio for estimate in estimates),
        error_cell(estimate.memory_ratio for estimate in estimates),
        "-" if covered is None else f"{covered:.0%}",
    ]


def print_shipped(runs: Sequence[PublishedRun]) -> None:
    """Print the shipped prior's accuracy on each table, and on all together."""
    print_header("Table", *ACCURACY_COLUMNS, "Estimated", "Wrongly predicted not to fit")
    finished = [run for run in runs if run.ok]
    readable = [run for run in finished if run.row]
    predicted = predict_rows([run.row for run in readable])
    estimate_of = dict(zip(map(id, readable), predicted, strict=True))
    for table in [*dict.fromkeys(run.table for run in finished), "All"]:
        in_table = [run for run in finished if table in (run.table, "All")]
        estimates = [estimate_of[id(run)] for run in in_table if run.row]
        unfit = [estimate_of[id(run)].fit_probability < 0.5 for run in in_table if run.is_usable]
        print_row(
            table,
            *accuracy_cells(estimates),
            f"{len(estimates) / len(in_table):.2%}",
            f"{statistics.mean(unfit):.2%}" if unfit else "-",
        )


def print_hybrids(runs: Sequence[PublishedRun]) -> None:
    """Print the accuracy on hybrids. Few rows say what was recomputed, so both ends are tried."""
    print_header("Hybrids", *ACCURACY_COLUMNS, "Predicted not to fit", "Nor with recompute=full")
    hybrids = [run for run in runs if run.ok and run.row and run.row.problem.model.layer_pattern]
    for table in dict.fromkeys(run.table for run in hybrids):
        rows = [run.row for run in hybrids if run.table == table]
        estimates = predict_rows(rows)
        recomputing = [replace(row, recipe=replace(row.recipe, recompute="full")) for row in rows]
        unfit = [
            sum(estimate.fit_probability < 0.5 for estimate in predicted)
            for predicted in (estimates, predict_rows(recomputing))
        ]
        print_row(table, *accuracy_cells(estimates), *map(str, unfit))


def print_left_out(runs: Sequence[PublishedRun]) -> None:
    """Print the accuracy on each framework of a `generic` profile that is fitted to the others."""
    print_header("Left out", *ACCURACY_COLUMNS)
    generic = GenericFit(TrainingSet(runs, as_generic=True))
    speed_errors = []
    coverages = []
    all_estimates = []
    for name in generic.frameworks:
        unseen = generic.without(name)
        rows = [run.as_generic for run in runs if run.framework == name and run.ok]
        estimates = predict_rows([with_framework(row, unseen) for row in rows if row])
        speed_errors.append(median_error(estimate.speed_ratio for estimate in estimates)[0])
        coverages.append(coverage(estimates))
        all_estimates += estimates
        print_row(name, *accuracy_cells(estimates))
    print_row(
        "Median of these",
        f"{statistics.median(speed_errors):.1%}",
        "",
        f"{statistics.median(coverages):.0%}",
    )
    print_row("All runs together", *accuracy_cells(all_estimates))


def main() -> None:
    """Print two tables, and the third if there are enough frameworks to leave one out."""
    parser = new_parser(__doc__)
    parser.add_argument("runs", type=Path, help="a folder of run tables")
    runs = read_runs(parser.parse_args().runs)
    print_shipped(runs)
    print()
    print_hybrids(runs)
    if len({run.framework for run in runs if run.is_usable}) > 2:
        print()
        print_left_out(runs)


if __name__ == "__main__":
    main()
