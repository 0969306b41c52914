"""How well some predictions agree with what their runs measured."""

import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from autotune.planning.predict import PredictedRow, median_error
from autotune.priors.evidence import Evidence

CONFIDENT = 0.95  # a chance of fitting


class Score(NamedTuple):
    """An error or a share, and the number of runs that it is over."""

    figure: float
    runs: int


class Scores(NamedTuple):
    """A table's scores. One that no run can give is None."""

    throughput_error: Score | None
    memory_error: Score | None
    within_interval: Score | None
    wrong_verdicts: Score | None
    ooms_among_confident: Score | None


def scores_of(predictions: Sequence[PredictedRow], evidence: Evidence) -> Scores:
    """Return the median errors and the shares of these predictions."""
    timed = [predicted for predicted in predictions if predicted.speed_ratio]
    judged = [predicted for predicted in predictions if predicted.row.fitted is not None]
    confident = [predicted for predicted in judged if predicted.fit_probability >= CONFIDENT]
    within = [predicted.is_within(predicted.speed_interval(evidence)) for predicted in timed]
    return Scores(
        throughput_error=_median(predicted.speed_ratio for predicted in timed),
        memory_error=_median(predicted.memory_ratio for predicted in predictions),
        within_interval=_share(within),
        wrong_verdicts=_share([has_wrong_verdict(predicted) for predicted in judged]),
        ooms_among_confident=_share([not predicted.row.fitted for predicted in confident]),
    )


def has_wrong_verdict(predicted: PredictedRow) -> bool:
    """Return whether the run's outcome is known, and is the one that was rated less likely."""
    fitted = predicted.row.fitted
    return fitted is not None and fitted != (predicted.fit_probability >= 0.5)


def mean_over_tables(tables: Sequence[Scores]) -> Scores:
    """Return the mean of each score, in which every table that has it counts the same."""
    means = []
    for scores in zip(*tables, strict=True):
        known = [score for score in scores if score]
        figures, runs = [score.figure for score in known], sum(score.runs for score in known)
        means.append(Score(statistics.mean(figures), runs) if known else None)
    return Scores(*means)


def _median(ratios: Iterable[float | None]) -> Score | None:
    error = median_error(ratios)
    return Score(*error) if error else None


def _share(outcomes: Sequence[bool]) -> Score | None:
    return Score(statistics.mean(outcomes), len(outcomes)) if outcomes else None
