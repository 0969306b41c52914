"""The prior's error on a folder of run tables, with their labels hidden. Prints two Markdown tables.

.venv/bin/python scripts/benchmark_accuracy.py RUN_TABLES

The first is the shipped model's. In the second, each framework is left out of the fit and priced as generic.
"""

import argparse
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from autotune.planning.predict import PredictedRow, median_error, predict_rows
from autotune.priors.uncertainty import uncertainty_of
from fitting.generic import GenericFit
from fitting.overheads import Evidence
from fitting.runs import Run, read_runs, with_framework


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))


def error_cell(ratios: Iterable[float | None]) -> str:
    result = median_error(ratios)
    return f"{result[0]:.1%} ({result[1]:,})" if result else "-"


def coverage(priced: Sequence[PredictedRow]) -> float:
    """The share of measured speeds that lie in their 80% interval."""
    timed = [(each.row, each.tokens_per_s_per_device) for each in priced if each.speed_ratio]
    intervals = [
        (row.tokens_per_s_per_device, *uncertainty_of(row.problem, row.recipe).interval(speed))
        for row, speed in timed
    ]
    return statistics.mean(low <= measured <= high for measured, low, high in intervals)


def shipped(runs: Sequence[Run]) -> None:
    print_header(
        "Table",
        "Throughput (runs)",
        "Memory (runs)",
        "In the interval",
        "Priced",
        "Wrongly called unfit",
    )
    finished = [run for run in runs if run.ok]
    priced = dict(
        zip(
            (id(run) for run in finished if run.row),
            predict_rows([run.row for run in finished if run.row]),
            strict=True,
        )
    )
    for table in [*dict.fromkeys(run.table for run in finished), "All"]:
        its = [run for run in finished if table in (run.table, "All")]
        estimates = [priced[id(run)] for run in its if run.row]
        stated = [priced[id(run)].fit_probability < 0.5 for run in its if run.is_stated]
        print_row(
            table,
            error_cell(each.speed_ratio for each in estimates),
            error_cell(each.memory_ratio for each in estimates),
            f"{coverage(estimates):.0%}" if any(each.speed_ratio for each in estimates) else "-",
            f"{len(estimates) / len(its):.2%}",
            f"{statistics.mean(stated):.2%}" if stated else "-",
        )


def left_out(runs: Sequence[Run]) -> None:
    print_header("Left out", "Throughput (runs)", "Memory (runs)", "In the interval")
    generic, errors, coverages, everything = GenericFit(Evidence(runs, as_generic=True)), [], [], []
    for name in generic.frameworks:
        unseen = generic.without(name)
        its = (run.as_generic for run in runs if run.framework == name and run.ok)
        estimates = predict_rows([with_framework(row, unseen) for row in its if row])
        errors.append(median_error(each.speed_ratio for each in estimates)[0])
        coverages.append(coverage(estimates))
        everything += estimates
        cells = (
            error_cell(each.speed_ratio for each in estimates),
            error_cell(each.memory_ratio for each in estimates),
        )
        print_row(name, *cells, f"{coverages[-1]:.0%}")
    print_row(
        "Median of these",
        f"{statistics.median(errors):.1%}",
        "",
        f"{statistics.median(coverages):.0%}",
    )
    cells = (
        error_cell(each.speed_ratio for each in everything),
        error_cell(each.memory_ratio for each in everything),
    )
    print_row("All runs together", *cells, f"{coverage(everything):.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("runs", type=Path)
    runs = read_runs(parser.parse_args().runs)
    shipped(runs)
    if len({run.framework for run in runs if run.is_stated}) > 2:
        print()
        left_out(runs)


if __name__ == "__main__":
    main()
