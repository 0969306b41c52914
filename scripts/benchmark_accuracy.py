"""Print the prior's error on each run table, when it is fitted to all the other tables.

    .venv/bin/python scripts/benchmark_accuracy.py RUN_TABLES

Every coefficient and every error is refitted for each table, and the rows' labels are hidden. Rows
that are set aside are never fitted to, and are scored after the others.
"""

from collections.abc import Sequence

from benchmark_common import new_parser, print_header, print_row

from autotune.planning.predict import predict_rows
from fitting.constants import count_assumed_in_catalogue, count_named_constants
from fitting.prior_fit import PriorFit, PriorFitter
from fitting.runs import PublishedRun, add_table_arguments, read_runs, split_aside
from fitting.scores import CONFIDENT, Scores, mean_over_tables, scores_of

COLUMNS = (
    "Throughput",
    "Memory",
    "In the interval",
    "Wrong fit verdicts",
    f"OOMs among runs rated {CONFIDENT:.0%}",
)


def print_scores(name: str, scores: Scores) -> None:
    """Print one row, with each score's number of runs in brackets."""
    print_row(name, *(f"{score.figure:.1%} ({score.runs:,})" if score else "-" for score in scores))


def print_left_out(runs: Sequence[PublishedRun], fitter: PriorFitter) -> list[Scores]:
    """Print and return each table's scores under a fit that has not seen it."""
    print_header("Left out", *COLUMNS)
    all_scores = []
    for table in dict.fromkeys(run.table for run in runs):
        fit = fitter.without(table)
        rows = [run.row for run in runs if run.table == table and run.row]
        predicted = predict_rows(fit.applied_to(rows))
        all_scores.append(scores_of(predicted, fit.evidence))
        print_scores(table, all_scores[-1])
        mixed = [one for one in predicted if one.row.problem.cluster.pools]
        if 0 < len(mixed) < len(predicted):
            others = [one for one in predicted if not one.row.problem.cluster.pools]
            print_scores(f"{table}, mixed devices", scores_of(mixed, fit.evidence))
            print_scores(f"{table}, one kind", scores_of(others, fit.evidence))
    return all_scores


def print_counts(runs: Sequence[PublishedRun], fit: PriorFit) -> None:
    """Print how many rows were estimated, and how many figures the cost model rests on."""
    known = [run for run in runs if run.ok]
    refused = [run.table for run in known if run.row is None]
    print(f"Estimated: {len(known) - len(refused):,} of {len(known):,} runs that finished.")
    for table in dict.fromkeys(refused):
        print(f"Refused: {refused.count(table)} in {table}.")
    errors = sum(name.endswith("_error") for name in (*vars(fit), *vars(fit.evidence)))
    print(f"Fitted: {len(fit.coefficients)} coefficients of time, and {errors} sizes of errors.")
    print(f"Not fitted: {count_named_constants()} numbers in named constants.")
    print(f"Assumed in the catalogue: {count_assumed_in_catalogue()} figures.")


def main() -> None:
    parser = new_parser(__doc__)
    add_table_arguments(parser)
    arguments = parser.parse_args()
    runs, aside = split_aside(read_runs(arguments.runs), arguments.aside)
    fitter = PriorFitter(runs)
    print_scores("Mean of the tables", mean_over_tables(print_left_out(runs, fitter)))
    if aside:
        print()
        print_left_out(aside, fitter)
    print()
    print_counts(runs, fitter.without())


if __name__ == "__main__":
    main()
