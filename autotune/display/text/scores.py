"""Say how much of a run table was predicted, and how well against its own measurements."""

from collections.abc import Iterator, Sequence

from autotune.inputs.tables.csv_file import CsvTable
from autotune.planning.predict import PredictedRow, median_error
from autotune.planning.predict_table import PredictedTable
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.errors import BadInput
from autotune.schema.units import counted


def score_sentences(result: PredictedTable) -> list[str]:
    """Return how many rows were estimated, and then the scores of those that have measurements."""
    predicted = [row for row in result.rows if isinstance(row, PredictedRow)]
    intervals = [interval for interval in result.speed_intervals if interval]
    return [
        *_coverage(result.table, result.rows),
        *_errors(predicted),
        *_interval_score(predicted, intervals),
        *_fit_scores(predicted),
        *_unscored(predicted),
    ]


def _coverage(table: CsvTable, results: Sequence[PredictedRow | BadInput]) -> Iterator[str]:
    """Yield how many rows were estimated, and why the first of the others was not."""
    problems = [
        f"Line {line}: {result}"
        for line, result in zip(table.lines, results, strict=True)
        if isinstance(result, BadInput)
    ]
    yield f"Estimated {len(results) - len(problems):,} of {counted(len(results), 'row')}."
    if problems:
        yield f"For the others, the problem column says why. {problems[0]}"


def _errors(predicted: Sequence[PredictedRow]) -> Iterator[str]:
    """Yield the median errors against the table's measurements."""
    scores = {
        "Throughput": median_error(result.speed_ratio for result in predicted),
        "Memory": median_error(result.memory_ratio for result in predicted),
    }
    for name, score in scores.items():
        if score:
            error, runs = score
            yield f"{name}: median absolute error {error:.1%} over {counted(runs, 'run')}."


def _interval_score(
    predicted: Sequence[PredictedRow], intervals: Sequence[tuple[float, float]]
) -> Iterator[str]:
    """Yield how many measured speeds lie within their interval."""
    within = [
        result.is_within(interval)
        for result, interval in zip(predicted, intervals, strict=True)
        if result.speed_ratio
    ]
    if within:
        runs = counted(len(within), "run")
        yield f"Within the {INTERVAL:.0%} interval: {sum(within):,} of {runs}."


def _fit_scores(predicted: Sequence[PredictedRow]) -> Iterator[str]:
    """Yield how many runs of each stated status were predicted not to fit."""
    with_status = [result for result in predicted if "status" in result.row.stated]
    for status, ending in (("ok", "finished"), ("oom", "ran out of memory")):
        runs = [result for result in with_status if result.row.status == status]
        if runs:
            too_large = sum(result.fit_probability < 0.5 for result in runs)
            total = counted(len(runs), "run")
            yield f"Predicted not to fit: {too_large:,} of {total} that {ending}."


def _unscored(predicted: Sequence[PredictedRow]) -> Iterator[str]:
    """Yield how many finished runs have an unreadable measurement, and the first one's reason."""
    finished = [result.row for result in predicted if result.row.status == "ok"]
    reasons = [row.unread[0] for row in finished if row.unread]
    if reasons:
        rows = counted(len(reasons), "row")
        yield f"Not scored: a measurement in {rows}. {reasons[0].removesuffix('.')}."
