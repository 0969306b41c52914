"""Which of the screened recipes deserves a full trial next."""

import statistics
from collections.abc import Sequence

from autotune.schema.outcome import Trial, standing
from autotune.schema.request import Request
from autotune.schema.result import figures_of

REACH = 0.2  # by which a finalist's projection may trail the best: twice a projection's usual error


def next_promotion(request: Request, trials: Sequence[Trial]) -> Trial | None:
    """The fastest goes first, so that a sweep which is cut short has measured its winner. Then goes the baseline."""
    screened = [trial for trial in standing(trials) if trial.outcome.trainer != "full"]
    measured = [each for each in trials if each.outcome.trainer == "full" and _is_clear(request, each)]
    fastest = min((trial for trial in screened if _is_clear(request, trial)), key=_step_s, default=None)
    if fastest is not None and not measured:
        return fastest
    if (baseline := _baseline(request, trials)) in screened:
        return baseline
    if fastest is not None:
        has_place = len(measured) < request.search.finalists
        to_beat_s = min(map(_step_s, measured)) * (1 + (REACH if has_place else -request.search.tolerance))
        if _correction(trials) * _step_s(fastest) <= to_beat_s:
            return fastest
    # What broke a slice need not break the job. Without an answer, one that is tight will have to do.
    unjudged = [trial for trial in screened if trial.outcome.status in ("failed", "timeout")]
    has_answer = any(trial.outcome.trainer == "full" and trial.outcome.figures for trial in trials)
    tight = [trial for trial in screened if trial.outcome.figures and not has_answer]
    return next(iter(unjudged + sorted(tight, key=lambda trial: figures_of(trial).peak_bytes)), None)


def _baseline(request: Request, trials: Sequence[Trial]) -> Trial | None:
    problem = request.problem
    finished = (trial for trial in standing(trials) if trial.outcome.figures and trial.model == problem.model)
    alike = [trial for trial in finished if request.baseline in (None, trial.recipe)]
    return min(alike, key=lambda trial: problem.intricacy(trial.recipe), default=None)


def _correction(trials: Sequence[Trial]) -> float:
    """Measured over projected time, where both are known."""
    times_s = {
        (trial.model, trial.recipe, figures.time_evidence): figures.step_time_s
        for trial in trials
        if (figures := trial.outcome.figures)
    }
    ratios = [
        time_s / times_s[model, recipe, "projected"]
        for (model, recipe, evidence), time_s in times_s.items()
        if evidence == "measured" and (model, recipe, "projected") in times_s
    ]
    return statistics.geometric_mean(ratios or [1])


def _is_clear(request: Request, trial: Trial) -> bool:
    return trial.outcome.figures is not None and trial.outcome.figures.peak_bytes <= request.most_peak_bytes


def _step_s(trial: Trial) -> float:
    return figures_of(trial).step_time_s
