"""Print how well three runs of a table, given as `search.history`, predict its other runs.

    .venv/bin/python scripts/benchmark_history.py RUN_TABLES --aside reports,llmq

The prior is refitted without each table. Three of its timed runs are drawn at random, several
times, and every figure is the mean over the draws. "One factor" scales the prior by the median
ratio of the three. Tune with --tuning, which has draws of its own, and report without it.
"""

import math
import pickle
import random
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from benchmark_common import new_parser, print_header, print_row

from autotune.planning.predict import PredictedRow, median_error, predict_rows
from autotune.planning.predict_table import corrected_rows
from autotune.priors.evidence import Evidence
from fitting.prior_fit import PriorFit, PriorFitter
from fitting.runs import PublishedRun, add_table_arguments, read_runs, split_aside

KNOWN_RUNS = 3
FEWEST_SCORED_RUNS = 2
# Each draw scores a new sample of a large table.
DRAWS, SCORED_RUNS = 12, 30
QUICK_DRAWS, QUICK_SCORED_RUNS = 4, 15
MOST_RUNS_OF_A_TABLE = 200


class Scores(NamedTuple):
    """These are the scores of one way to predict. One that no run can give is None."""

    throughput_error: float | None
    memory_error: float | None
    within_interval: float | None
    interval_reach: float | None
    """How far the interval reaches above its middle, as a share."""


class Comparison(NamedTuple):
    """These are the scores of each way to predict, on the same runs."""

    prior: Scores
    one_factor: Scores
    history: Scores


def scores_of(predictions: Sequence[PredictedRow], evidence: Evidence) -> Scores:
    """Return the median errors of these timed runs, and the coverage and size of the intervals."""
    intervals = [predicted.speed_interval(evidence) for predicted in predictions]
    return Scores(
        throughput_error=_median_error(predicted.speed_ratio for predicted in predictions),
        memory_error=_median_error(predicted.memory_ratio for predicted in predictions),
        within_interval=statistics.mean(map(PredictedRow.is_within, predictions, intervals)),
        interval_reach=statistics.median(math.sqrt(high / low) - 1 for low, high in intervals),
    )


def scores_of_one_factor(known: Sequence[PredictedRow], others: Sequence[PredictedRow]) -> Scores:
    """Return the errors that are left when the prior is scaled by the known runs' median ratio."""

    def error_of(ratio_name: str) -> float | None:
        known_ratios = list(filter(None, (getattr(run, ratio_name) for run in known)))
        factor = statistics.median(known_ratios) if known_ratios else 1
        ratios = filter(None, (getattr(run, ratio_name) for run in others))
        return _median_error(ratio / factor for ratio in ratios)

    return Scores(error_of("speed_ratio"), error_of("memory_ratio"), None, None)


def compare(
    runs: Sequence[PublishedRun], fit: PriorFit, seed: str, draws: int, scored_runs: int
) -> Comparison:
    """Return the mean scores of one table's timed runs, over several draws of the known ones."""
    generator = random.Random(seed)
    sample = generator.sample(runs, min(len(runs), MOST_RUNS_OF_A_TABLE))
    rows = fit.applied_to([run.row for run in sample if run.row])
    by_prior = list(zip(rows, predict_rows(rows), strict=True))
    comparisons = []
    for _ in range(draws):
        generator.shuffle(by_prior)
        past, known = zip(*by_prior[:KNOWN_RUNS], strict=True)
        others = [predicted for _, predicted in by_prior[KNOWN_RUNS:][:scored_runs]]
        comparison = Comparison(
            prior=scores_of(others, fit.evidence),
            one_factor=scores_of_one_factor(known, others),
            history=scores_of(corrected_rows(others, past), fit.evidence),
        )
        comparisons.append(comparison)
    return mean_of(comparisons)


def mean_of(comparisons: Sequence[Comparison]) -> Comparison:
    """Return the mean of each score, over the comparisons that have it."""
    means = []
    for all_scores in zip(*comparisons, strict=True):
        means.append(Scores(*map(_mean_of_known, zip(*all_scores, strict=True))))
    return Comparison(*means)


def _mean_of_known(figures: Sequence[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return statistics.mean(known) if known else None


def _median_error(ratios: Iterable[float | None]) -> float | None:
    score = median_error(ratios)
    return score[0] if score else None


def print_comparison(name: str, comparison: Comparison) -> None:
    """Print one row, in which each cell has one score of every way to predict that has it."""
    cells = []
    for figures in zip(*comparison, strict=True):
        shown = [f"{figure:.1%}" for figure in figures if figure is not None]
        cells.append(" / ".join(shown) or "-")
    print_row(name, *cells)


def fits_without_each_table(
    runs: Sequence[PublishedRun], tables: Iterable[str], cache: Path | None
) -> dict[str, PriorFit]:
    """Return for each table the fit to all the others, from the cache if that exists."""
    if cache and cache.exists():
        fits: dict[str, PriorFit] = pickle.loads(cache.read_bytes())
        return fits
    fitter = PriorFitter(runs)
    fits = {table: fitter.without(table) for table in tables}
    if cache:
        cache.write_bytes(pickle.dumps(fits))
    return fits


def timed_runs_by_table(runs: Sequence[PublishedRun]) -> dict[str, list[PublishedRun]]:
    """Return the timed runs of each table that has enough of them."""
    by_table: dict[str, list[PublishedRun]] = {}
    for run in runs:
        if run.ok and run.row and run.row.timed:
            by_table.setdefault(run.table, []).append(run)
    fewest = KNOWN_RUNS + FEWEST_SCORED_RUNS
    return {table: timed for table, timed in by_table.items() if len(timed) >= fewest}


def main() -> None:
    parser = new_parser(__doc__)
    add_table_arguments(parser)
    parser.add_argument("--quick", action="store_true", help="fewer draws, and smaller samples")
    parser.add_argument("--tuning", action="store_true", help="use the draws that are for tuning")
    parser.add_argument(
        "--fits", type=Path, metavar="FILE", help="keep the refitted priors here, for the next time"
    )
    arguments = parser.parse_args()
    sizes = (QUICK_DRAWS, QUICK_SCORED_RUNS) if arguments.quick else (DRAWS, SCORED_RUNS)
    purpose = "tuning" if arguments.tuning else "report"

    all_runs = read_runs(arguments.runs)
    runs, aside = split_aside(all_runs, arguments.aside)
    fits = fits_without_each_table(runs, timed_runs_by_table(all_runs), arguments.fits)
    print("Errors: prior / one factor / history. Intervals: prior / history.")
    for heading, part in (("Left out", runs), ("Set aside", aside)):
        comparisons = []
        for table, timed in timed_runs_by_table(part).items():
            if not comparisons:
                print()
                print_header(heading, "Throughput", "Memory", "In the interval", "Its reach")
            comparisons.append(compare(timed, fits[table], f"{purpose} {table}", *sizes))
            print_comparison(table, comparisons[-1])
        if comparisons:
            print_comparison("Mean of the tables", mean_of(comparisons))


if __name__ == "__main__":
    main()
