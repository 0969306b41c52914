"""Lessons say what the trials have shown about the prior, in words and as settings."""

from collections.abc import Sequence

import numpy as np

from autotune.priors.causes import CAUSES, TIME_SCENARIOS, WHOLE_STEPS, Cause
from autotune.schema.lesson import Lesson
from autotune.schema.problem import Problem
from autotune.search.hypotheses import HYPOTHESES, is_of, loading_of
from autotune.search.observations import Observation
from autotune.search.surrogate import Posterior, Surrogate

SURE_ENOUGH = 0.7  # the chance from which a cause is named
WORTH_SAYING = 1.05  # the least factor that makes a lesson
FEWEST_RUNS = 2  # One run cannot tell a cause from a mishap of its own.


def lessons_of(
    problem: Problem, surrogate: Surrogate, observations: Sequence[Observation] = ()
) -> tuple[Lesson, ...]:
    """Return the hidden cause if the runs single one out, and the factor that is left on all steps.

    The surrogate's earlier runs count too.
    """
    posterior = Posterior(surrogate, observations)
    lessons = []
    loading = np.zeros(len(TIME_SCENARIOS))
    for cause in CAUSES:
        chances = posterior.chances * is_of(cause)
        if cause is not WHOLE_STEPS and chances.sum() >= SURE_ENOUGH:
            log_factors = np.log([hypothesis.factor for hypothesis in HYPOTHESES])
            factor = _rounded(np.exp(np.average(log_factors, weights=chances)))
            lessons.append(_lesson(problem, cause, factor))
            loading = loading_of(cause, factor, TIME_SCENARIOS)

    left = posterior.time.left_after(loading)
    if len(left) >= FEWEST_RUNS and abs(np.median(left)) >= np.log(WORTH_SAYING):
        prefix = "apart from that, " if lessons else ""
        lessons.append(_lesson(problem, WHOLE_STEPS, _rounded(np.exp(np.median(left))), prefix))
    return tuple(lessons)


def _lesson(problem: Problem, cause: Cause, factor: float, prefix: str = "") -> Lesson:
    value = cause.value_in(problem, factor)
    settings = {cause.setting: _rounded(value) if cause.is_coefficient else value}
    sentence = prefix + cause.sentence(factor)
    if cause.section == "cluster":
        return Lesson(sentence=sentence, cluster=settings)
    return Lesson(sentence=sentence, framework=settings)


def _rounded(factor: float) -> float:
    return float(f"{factor:.3g}")
