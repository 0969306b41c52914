"""Time one suggestion among very many real recipes."""

import statistics
import time

import numpy as np
import optuna
from optuna.trial import TrialState

from autotune.inputs.config.request import load_request
from autotune.planning.ranker import Ranker
from autotune.search.prior import Prior
from autotune.search.sampler import BeliefSampler, report
from searching.truth import Truth, ordinary_world

CANDIDATES = 100_000
WIDE_SPACE = (
    "model=llama3-70b cluster=h100 cluster.devices=512 framework=generic memory=all precision=all"
)
TRIALS_BEFORE = (0, 8)
REPEATS = 3


def suggestion_seconds() -> dict[int, float]:
    """Return the median CPU seconds of `study.ask`, by the number of trials before it."""
    request = load_request(WIDE_SPACE.split())
    generator = np.random.default_rng(0)
    legal = Ranker().rank(request.problem, request.axes, request.search.likely_to_fit).recipes
    recipes = legal.take(generator.choice(len(legal), CANDIDATES, replace=False))
    prior = Prior.of(request.problem, recipes)
    truth = ordinary_world(request.problem, recipes, generator).truth()
    studies = [_time_a_study(prior, truth) for _ in range(REPEATS)]
    return {count: statistics.median(study[count] for study in studies) for count in TRIALS_BEFORE}


def _time_a_study(prior: Prior, truth: Truth) -> list[float]:
    """Return the CPU seconds of each suggestion of a new sampler."""
    sampler = BeliefSampler(prior)
    study = optuna.create_study(sampler=sampler, direction="maximize")
    distributions = sampler.distributions
    seconds = []
    for _ in range(max(TRIALS_BEFORE) + 1):
        start_s = time.process_time()
        trial = study.ask(distributions)
        seconds.append(time.process_time() - start_s)
        [row] = prior.grid.rows_with(trial.params)
        if truth.fits[row]:
            report(trial, peak_bytes=truth.peak_bytes[row])
            study.tell(trial, truth.speed[row])
        else:
            report(trial, oom=True)
            study.tell(trial, state=TrialState.FAIL)
    return seconds
