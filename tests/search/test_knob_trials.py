"""Where the prior cannot know whether a knob gains or loses, a trial decides."""

import shlex
from dataclasses import replace

import optuna
import pytest

from autotune.inputs.commands.request import CommandSettings, load_plan_requests
from autotune.inputs.commands.stacks import unrun_stack
from autotune.inputs.commands.words import parse_command
from autotune.inputs.config.request import load_request
from autotune.planning.ranker import Ranker
from autotune.priors.columns import Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.uncertainty import SAFE
from autotune.schema.observer import Observer
from autotune.schema.recipe import SETTLED_BY_TRIAL, SIMPLEST
from autotune.search.sampler import BeliefSampler, report
from autotune.tuning.preflight import find_candidates
from autotune.tuning.scheduler import NextTrial, next_trial
from autotune.tuning.trial_cost import trial_cost
from support.launches import LLAMA_FLAGS, TORCHRUN

DENSE = (
    f"{TORCHRUN} pretrain_gpt.py {LLAMA_FLAGS} --micro-batch-size 1 --global-batch-size 128 "
    "--use-distributed-optimizer"
)
EXPERTS = (
    f"{DENSE} --num-experts 32 --moe-ffn-hidden-size 1024 --moe-router-topk 8 "
    "--expert-model-parallel-size 16"
)
NARROW = ["cluster=h100", "recipe.cp=1", "recipe.pp=1", "recipe.tp=1,2"]


def request_to_sweep(command, out):
    command = parse_command(shlex.split(command))
    return CommandSettings(NARROW, command, None).sweep_request(unrun_stack(command), None, out)


@pytest.fixture(scope="module")
def searches(tmp_path_factory):
    requests = {
        command: request_to_sweep(command, tmp_path_factory.mktemp("sweep"))
        for command in (DENSE, EXPERTS)
    }
    return {
        command: (request, find_candidates(request, Observer()))
        for command, request in requests.items()
    }


def is_on(recipe, field):
    return getattr(recipe, field) != getattr(SIMPLEST, field)


def swept(request, candidates, speed_of):
    """Return the speed of each recipe that a sweep tries, in order. None is a failure."""
    sampler = BeliefSampler(candidates.surrogate)
    sampler.cost = trial_cost(request)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    speeds = {}
    for _ in range(request.search.trials):
        choice = next_trial(candidates, sampler, sampler.search_state(study), request.search)
        if not isinstance(choice, NextTrial):
            break
        row, recipe = choice.candidate.row, choice.candidate.recipe
        trial = sampler.ask(study, row)
        speeds[recipe] = speed_of(recipe)
        if speeds[recipe] is None:
            study.tell(trial, state=optuna.trial.TrialState.FAIL)
        else:
            report(trial, peak_bytes=candidates.surrogate.prior.peak_bytes[row])
            study.tell(trial, speeds[recipe])
    return speeds


def predicted_speed(request, recipe, **changes):
    estimates = estimate_recipes(request.problem, Recipes.of([replace(recipe, **changes)]))
    return float(request.problem.tokens_per_s_per_device(estimates.step_time_s[0]))


@pytest.mark.parametrize("gain", [-0.1, 0.1])
@pytest.mark.parametrize(
    ("command", "field"),
    [(DENSE, "cuda_graphs"), *((EXPERTS, field) for field in SETTLED_BY_TRIAL)],
    ids=["dense", *SETTLED_BY_TRIAL],
)
def test_the_winner_has_the_knob_only_if_it_really_gains(searches, command, field, gain):
    request, candidates = searches[command]

    def speed_of(recipe):
        without = predicted_speed(request, recipe, **{field: getattr(SIMPLEST, field)})
        return without * (1 + gain) if is_on(recipe, field) else without

    speeds = swept(request, candidates, speed_of)

    assert {is_on(recipe, field) for recipe in speeds} == {False, True}
    assert is_on(max(speeds, key=speeds.get), field) == (gain > 0)


def test_a_dispatcher_whose_library_is_missing_is_soon_given_up(searches):
    request, candidates = searches[EXPERTS]

    def speed_of(recipe):
        is_missing = recipe.moe_dispatcher in ("deepep", "hybridep")
        return None if is_missing else predicted_speed(request, recipe)

    speeds = swept(request, candidates, speed_of)

    assert 1 <= list(speeds.values()).count(None) <= 2
    assert max(filter(None, speeds.values())) > speeds[request.baseline]


def test_a_sweep_of_a_command_has_the_other_lossless_knobs_where_they_help(searches):
    recipes = searches[EXPERTS][1].recipes
    assert recipes.values_of("dp_overlap") == {False, True}
    assert len(recipes.values_of("recompute_modules")) > 1
    assert recipes.values_of("optimizer_state_dtype") == {"fp32"}
    assert len(recipes.distinct(recipes.fields)[0]) == len(recipes)


def planned(request):
    return Ranker.for_plan(request).rank(request.problem, request.axes, SAFE)


def test_a_plan_of_a_command_leaves_them_to_a_sweep():
    [request] = load_plan_requests(NARROW, shlex.split(EXPERTS), None)

    best = planned(request).best(SAFE)

    assert not any(is_on(best, field) for field in SETTLED_BY_TRIAL)
    assert "sweep also tries moe_dispatcher, moe_overlap, cuda_graphs" in " ".join(request.notes)


def test_a_plan_that_is_asked_to_search_one_calls_its_gain_assumed():
    words = ["model=llama3-8b", "framework=megatron", "recipe.cuda_graphs=auto", *NARROW]
    notes = " ".join(planned(load_request(words)).notes)
    assert "The gain from cuda_graphs=true is assumed" in notes
