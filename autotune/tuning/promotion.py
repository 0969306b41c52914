"""This module says which of the screened recipes deserves a full trial next."""

import statistics
from collections.abc import Sequence

from autotune.schema.comparable import rivals
from autotune.schema.request import Request
from autotune.schema.result import figures_of
from autotune.schema.trial import Trial, current_trials

# The share by which a finalist's projection may trail the best: twice a projection's typical error.
MAX_SHORTFALL = 0.2


def next_promotion(request: Request, trials: Sequence[Trial]) -> Trial | None:
    """Return the screened trial whose recipe should get the next full trial, if any should.

    The best goes first, so that a sweep which is cut short has measured its winner. The baseline
    follows, then the other contenders, and last the recipes that no proxy could judge.
    """
    ranked = rivals(request.problem, trials)
    trials = [trial for trial in trials if trial in ranked or not trial.outcome.figures]
    screened = [trial for trial in current_trials(trials) if not trial.outcome.is_full]
    measured = [trial for trial in trials if trial.outcome.is_full and trial.outcome.figures]
    if request.search.seeks_memory:
        contender = _low_memory_contender(request, trials)
    else:
        contender = _fastest_contender(request, trials)
    has_an_answer = any(request.leaves_headroom(trial.outcome) for trial in measured)
    if contender is not None and not has_an_answer:
        return contender
    baseline = _baseline(request, trials)
    if baseline in screened:
        return baseline
    if contender is not None:
        return contender
    # What broke a slice need not break the job.
    for trial in screened:
        if trial.outcome.status in ("failed", "timeout"):
            return trial
    if measured:
        return None
    # Without any answer, a recipe that leaves too little headroom will have to do.
    finished = [trial for trial in screened if trial.outcome.figures]
    return min(finished, key=_peak_bytes, default=None)


def _fastest_contender(request: Request, trials: Sequence[Trial]) -> Trial | None:
    """Return the fastest screened trial, if it may become a finalist or should win."""
    fitting = [trial for trial in current_trials(trials) if request.leaves_headroom(trial.outcome)]
    screened = [trial for trial in fitting if not trial.outcome.is_full]
    fastest = min(screened, key=_step_s, default=None)
    measured_s = [_step_s(trial) for trial in fitting if trial.outcome.is_full]
    if fastest is None or not measured_s:
        return fastest
    best_s = min(measured_s)
    to_beat_s = best_s * (1 + MAX_SHORTFALL)
    if sum(step_s <= to_beat_s for step_s in measured_s) >= request.search.finalists:
        to_beat_s = best_s * (1 - request.search.tolerance)  # every finalist's place is taken
    return fastest if _projection_correction(trials) * _step_s(fastest) <= to_beat_s else None


def _low_memory_contender(request: Request, trials: Sequence[Trial]) -> Trial | None:
    """Return the screened trial with the lowest peak that may win, or is on the Pareto front."""
    correction = _projection_correction(trials)

    def expected_step_s(trial: Trial) -> float:
        return _step_s(trial) if trial.outcome.is_full else _step_s(trial) * correction

    fitting = [trial for trial in current_trials(trials) if request.leaves_headroom(trial.outcome)]
    fitting.sort(key=lambda trial: (_peak_bytes(trial), expected_step_s(trial)))
    front = fitting[:1]
    for trial in fitting[1:]:
        may_win = _peak_bytes(trial) <= (1 + request.search.tolerance) * _peak_bytes(front[0])
        is_faster = expected_step_s(trial) < expected_step_s(front[-1])
        if is_faster and (may_win or request.search.seeks_speed):
            front.append(trial)
    return next((trial for trial in front if not trial.outcome.is_full), None)


def _baseline(request: Request, trials: Sequence[Trial]) -> Trial | None:
    """Return the trial of the user's own recipe, or else the simplest one that finished."""
    problem = request.problem
    comparable = [
        trial
        for trial in current_trials(trials)
        if trial.model == problem.model and trial.outcome.status != "rejected"
    ]
    if request.baseline is not None:
        # It need not have finished: the user knows better than a proxy whether it fits.
        return next((trial for trial in comparable if trial.recipe == request.baseline), None)
    finished = (trial for trial in comparable if trial.outcome.figures)
    return min(finished, key=lambda trial: problem.complexity(trial.recipe), default=None)


def _projection_correction(trials: Sequence[Trial]) -> float:
    """Return the mean ratio of a full trial's step time to its slice's, where both are known."""
    timed = [
        trial
        for trial in trials
        if trial.outcome.figures and trial.outcome.figures.time_evidence != "predicted"
    ]
    full_s = {
        (trial.model, trial.recipe): _step_s(trial) for trial in timed if trial.outcome.is_full
    }
    projected_s = {
        (trial.model, trial.recipe): _step_s(trial) for trial in timed if not trial.outcome.is_full
    }
    ratios = [step_s / projected_s[key] for key, step_s in full_s.items() if key in projected_s]
    return statistics.geometric_mean(ratios or [1])


def _step_s(trial: Trial) -> float:
    return figures_of(trial).step_time_s


def _peak_bytes(trial: Trial) -> int:
    return figures_of(trial).peak_bytes
