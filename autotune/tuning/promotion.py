"""Which of the screened recipes deserves a full trial next."""

import statistics
from collections.abc import Sequence

from autotune.schema.outcome import Trial, current_trials
from autotune.schema.request import Request
from autotune.schema.result import figures_of

REACH = 0.2  # by which a finalist's projection may trail the best: twice a projection's usual error


def next_promotion(request: Request, trials: Sequence[Trial]) -> Trial | None:
    """The best goes first, so that a sweep which is cut short has measured its winner. Then goes the baseline."""
    screened = [trial for trial in current_trials(trials) if trial.outcome.trainer != "full"]
    in_full = [
        trial for trial in trials if trial.outcome.trainer == "full" and trial.outcome.figures
    ]
    contender = (_leanest if request.search.seeks_memory else _fastest)(request, trials)
    if contender is not None and not any(_is_clear(request, trial) for trial in in_full):
        return contender
    if (baseline := _baseline(request, trials)) in screened:
        return baseline
    # What broke a slice need not break the job. Without an answer, one that is tight will have to do.
    unjudged = [trial for trial in screened if trial.outcome.status in ("failed", "timeout")]
    tight = [trial for trial in screened if trial.outcome.figures and not in_full]
    return contender or next(iter(unjudged + sorted(tight, key=_peak_bytes)), None)


def _fastest(request: Request, trials: Sequence[Trial]) -> Trial | None:
    clear = [trial for trial in current_trials(trials) if _is_clear(request, trial)]
    fastest = min(
        (trial for trial in clear if trial.outcome.trainer != "full"), key=_step_s, default=None
    )
    measured_s = [_step_s(trial) for trial in clear if trial.outcome.trainer == "full"]
    if fastest is None or not measured_s:
        return fastest
    best_s = min(measured_s)
    has_place = (
        sum(step_s <= best_s * (1 + REACH) for step_s in measured_s) < request.search.finalists
    )
    to_beat_s = best_s * (1 + (REACH if has_place else -request.search.tolerance))
    return fastest if _correction(trials) * _step_s(fastest) <= to_beat_s else None


def _leanest(request: Request, trials: Sequence[Trial]) -> Trial | None:
    """Of those on the Pareto front, if speed counts too."""
    correction = _correction(trials)

    def expected(trial: Trial) -> tuple[int, float]:
        return _peak_bytes(trial), _step_s(trial) * (
            1 if trial.outcome.trainer == "full" else correction
        )

    front: list[Trial] = []
    for trial in sorted(
        (each for each in current_trials(trials) if _is_clear(request, each)), key=expected
    ):
        may_win = not front or _peak_bytes(trial) <= (1 + request.search.tolerance) * _peak_bytes(
            front[0]
        )
        if (may_win or request.search.seeks_speed) and (
            not front or expected(trial)[1] < expected(front[-1])[1]
        ):
            front.append(trial)
    return next((trial for trial in front if trial.outcome.trainer != "full"), None)


def _baseline(request: Request, trials: Sequence[Trial]) -> Trial | None:
    """The user knows better than a proxy whether their own recipe fits."""
    problem = request.problem
    alike = [
        each
        for each in current_trials(trials)
        if each.model == problem.model and each.outcome.status != "rejected"
    ]
    if request.baseline is not None:
        return next((trial for trial in alike if trial.recipe == request.baseline), None)
    finished = (trial for trial in alike if trial.outcome.figures)
    return min(finished, key=lambda trial: problem.complexity(trial.recipe), default=None)


def _correction(trials: Sequence[Trial]) -> float:
    """A full trial's time over its slice's, where both are known."""
    times_s = {
        (trial.model, trial.recipe, trial.outcome.trainer): figures.step_time_s
        for trial in trials
        if (figures := trial.outcome.figures) and figures.time_evidence != "predicted"
    }
    ratios = [
        time_s / times_s[model, recipe, "slice"]
        for (model, recipe, rung), time_s in times_s.items()
        if rung == "full" and (model, recipe, "slice") in times_s
    ]
    return statistics.geometric_mean(ratios or [1])


def _is_clear(request: Request, trial: Trial) -> bool:
    return (
        trial.outcome.figures is not None
        and trial.outcome.figures.peak_bytes <= request.most_peak_bytes
    )


def _step_s(trial: Trial) -> float:
    return figures_of(trial).step_time_s


def _peak_bytes(trial: Trial) -> int:
    return figures_of(trial).peak_bytes
