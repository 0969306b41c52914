"""A search infers the hidden cause that misleads its prior, and says what it was."""

from functools import cache

import numpy as np
import pytest

from autotune.planning.replay import search
from autotune.priors.causes import CAUSES, MEMORY_SCENARIOS, TIME_SCENARIOS
from autotune.priors.predict import estimate_recipes
from autotune.schema.request import SearchSettings
from autotune.search.hypotheses import loading_of
from autotune.search.lessons import lessons_of
from autotune.search.observations import Observation
from autotune.search.prior import Prior
from autotune.search.space import legal_space
from autotune.search.surrogate import Surrogate
from support.requests import request_of

SPACE = (
    "model=llama3-8b cluster=a100-40gb cluster.devices=32 framework=megatron job.global_batch=64 "
    "parallelism=none recipe.tp=1,2,4,8 recipe.pp=1,2,4 recipe.micro_batch=1,2 recipe.zero=1,3 "
    "recipe.recompute=none,full recipe.offload=none,optimizer"
)
BY_SETTING = {cause.setting: cause for cause in CAUSES}


@cache
def space():
    request = request_of(SPACE)
    recipes = legal_space(request.problem, request.axes).recipes
    return request.problem, recipes, Prior.of(request.problem, recipes)


def outcomes_in(world, *, with_peaks=True):
    """Return what a trial of each recipe shows, if `world` is the problem as it really is."""
    _, recipes, _ = space()
    truth = estimate_recipes(world, recipes)
    speeds = world.tokens_per_s_per_device(truth.step_time_s)
    peaks_bytes = truth.reserved_bytes if with_peaks else [None] * len(recipes)
    return [
        Observation(row=row, speed=speeds[row], peak_bytes=peaks_bytes[row], fitted=True)
        if truth.memory_use[row] < 1
        else Observation(row=row, fitted=False)
        for row in range(len(recipes))
    ]


def swept(outcomes):
    """Return the trials of a sweep with the default settings."""
    trials = []
    picks = search(Surrogate(space()[2]), outcomes.__getitem__, SearchSettings(headroom=0))
    for row, converged in picks:
        if converged or len(trials) == SearchSettings.trials:
            break
        trials.append(outcomes[row])
    return trials


def spread_over(outcomes, count):
    finished = [outcome for outcome in outcomes if outcome.speed]
    return [finished[index] for index in np.random.default_rng(0).choice(len(finished), count)]


def corrected(problem, lessons):
    for lesson in lessons:
        problem = lesson.applied_to(problem)
    return problem


@pytest.mark.parametrize("setting", BY_SETTING)
def test_each_cause_has_the_effect_that_the_prior_gives_it_at_every_factor(setting):
    problem, recipes, prior = space()
    cause, before = BY_SETTING[setting], estimate_recipes(problem, recipes)
    for factor in cause.factors:
        after = estimate_recipes(cause.applied_to(problem, factor), recipes)
        time_ratios = 1 + prior.time_effects @ loading_of(cause, factor, TIME_SCENARIOS)
        memory_ratios = 1 + prior.memory_effects @ loading_of(cause, factor, MEMORY_SCENARIOS)
        assert np.median(abs(time_ratios * before.step_time_s / after.step_time_s - 1)) < 0.05
        assert np.median(abs(memory_ratios * before.memory_use / after.memory_use - 1)) < 0.02
    assert max(abs(time_ratios - 1).max(), abs(memory_ratios - 1).max()) > 0.02


def test_before_any_trial_the_forecast_is_the_priors_and_there_is_no_lesson():
    problem, _, prior = space()
    forecast = Surrogate(prior).forecast()
    assert forecast.speed.tolist() == prior.speed.tolist()
    assert forecast.peak_bytes.tolist() == prior.peak_bytes.tolist()
    assert lessons_of(problem, Surrogate(prior)) == ()


def test_a_factor_on_all_steps_takes_two_runs():
    problem, _, prior = space()
    runs = [Observation(row=row, speed=prior.speed[row] / 1200) for row in (0, 1)]
    assert lessons_of(problem, Surrogate(prior), runs[:1]) == ()
    [lesson] = lessons_of(problem, Surrogate(prior), runs)
    assert lesson.sentence == "whole steps are 1,200x slower than predicted"


def test_a_prior_that_is_right_teaches_no_lesson():
    problem, _, prior = space()
    assert lessons_of(problem, Surrogate(prior), swept(outcomes_in(problem))) == ()


@pytest.mark.parametrize(
    ("setting", "factor", "words"),
    [
        ("nic_slowdown", 4, "collectives across nodes are"),
        ("link_slowdown", 4, "collectives inside a node are"),
        ("launch_slowdown", 3, "the host launches kernels"),
        ("activation_factor", 1.6, "activations are"),
        ("shards_logits", 1, "the logits are not sharded"),
        ("step_slowdown", 1.3, "whole steps are 1.3x slower than predicted"),
    ],
)
def test_the_cause_is_named_and_its_settings_predict_the_other_recipes(setting, factor, words):
    problem, recipes, prior = space()
    world = BY_SETTING[setting].applied_to(problem, factor)
    lessons = lessons_of(problem, Surrogate(prior), spread_over(outcomes_in(world), 8))
    assert lessons[0].sentence.startswith(words)
    truth, learned = (
        estimate_recipes(one, recipes) for one in (world, corrected(problem, lessons))
    )
    assert learned.step_time_s == pytest.approx(truth.step_time_s, rel=0.1)
    assert learned.memory_use == pytest.approx(truth.memory_use, rel=0.05)


@pytest.mark.parametrize("with_peaks", [True, False])
@pytest.mark.parametrize(
    ("setting", "factor"), [("nic_slowdown", 8), ("launch_slowdown", 4), ("activation_factor", 2)]
)
def test_a_sweep_finds_the_best_that_the_prior_hides(setting, factor, with_peaks):
    problem, _, prior = space()
    outcomes = outcomes_in(BY_SETTING[setting].applied_to(problem, factor), with_peaks=with_peaks)
    near_the_best = 0.98 * max(outcome.speed or 0 for outcome in outcomes)
    priors_favourite = int(np.argmax(prior.speed * (prior.fullness < 1)))
    assert (outcomes[priors_favourite].speed or 0) < near_the_best
    assert max(trial.speed or 0 for trial in swept(outcomes)[:4]) >= near_the_best


def test_a_trial_that_only_fitted_makes_larger_recipes_likelier_to_fit():
    surrogate = Surrogate(space()[2])
    too_large = np.flatnonzero(surrogate.prior.fullness > 1)
    next_up, fitted = too_large[np.argsort(surrogate.prior.fullness[too_large])][[0, 3]]
    before = surrogate.forecast().fit_probability[next_up]
    after = surrogate.forecast([Observation(row=fitted, fitted=True)]).fit_probability[next_up]
    assert before < 0.5 < 0.7 < after


def test_a_near_twin_is_known_far_better_than_another_layout():
    request = request_of(f"{SPACE} recipe.tp_overlap=true,false")
    recipes = legal_space(request.problem, request.axes).recipes
    surrogate = Surrogate(Prior.of(request.problem, recipes))
    tried = recipes[
        recipes.rows_with({"tp": 2, "pp": 1, "zero": 1, "offload": "none", "tp_overlap": True})[0]
    ]
    [row], [twin], [other] = (
        recipes.rows_with(tried.values | change)
        for change in ({}, {"tp_overlap": False}, {"pp": 4})
    )
    forecast = surrogate.forecast([Observation(row=row, speed=0.8 * surrogate.prior.speed[row])])
    assert forecast.speed_error[twin] < 0.7 * forecast.speed_error[other]


def test_an_unknown_cpus_pace_is_not_put_down_to_the_settings_of_the_first_trial():
    request = request_of("model=tiny cluster=cpu recipe.attention_kernel=flash,math")
    recipes = legal_space(request.problem, request.axes).recipes
    prior = Prior.of(request.problem, recipes)
    unfused = recipes.rows_with({"attention_kernel": "math"})[0]
    [fused] = recipes.rows_with(recipes[unfused].values | {"attention_kernel": "flash"})
    forecast = Surrogate(prior).forecast([Observation(row=unfused, speed=4 * prior.speed[unfused])])
    assert forecast.speed[fused] / prior.speed[fused] == pytest.approx(4, rel=0.07)
