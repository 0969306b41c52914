"""A plan solves the stages of its leading pipelines, within what is open and can be exported."""

import re
from functools import cache

import pytest

from autotune.frameworks.legality import check_exportable
from autotune.planning.ranker import Ranker
from autotune.priors.account import account_of
from autotune.priors.uncertainty import SAFE
from autotune.schema.errors import BadInput
from autotune.schema.stages import stage_counts
from support.requests import explained, request_of

PIPELINE = (
    "model=llama3-70b cluster=h100 cluster.devices=32 recipe.tp=4 recipe.cp=1 recipe.pp=8 "
    "recipe.vpp=1 recipe.micro_batch=2 recipe.offload=none recipe.tp_overlap=false"
)
MEGATRON = f"{PIPELINE} framework=megatron"
OFF = "recipe.stage_layers=null recipe.stage_recompute=null"
MIXED = "model=llama3-70b cluster=32xh100+64xa100-80gb framework=megatron recipe.tp=8 recipe.cp=1"


@cache
def ranked(words, ranker=Ranker.for_plan):
    request = request_of(words)
    return ranker(request).rank(request.problem, request.axes, request.search.likely_to_fit)


def best_s(words):
    ranking = ranked(words)
    return ranking.estimates.step_time_s[ranking.fastest_first(SAFE)[0]]


def solved_fields(ranking):
    fields = ("stage_layers", "stage_recompute")
    return {field for field in fields if ranking.recipes.values_of(field) != {None}}


@pytest.mark.parametrize("framework", ["native", "megatron"])
def test_solved_stages_gain_and_can_be_exported(framework):
    words = f"{PIPELINE} framework={framework}"
    ranking = ranked(words)
    best = ranking.best(SAFE)
    assert best.stage_layers or best.stage_recompute
    check_exportable(ranking.problem, best)
    assert best_s(words) < 0.99 * best_s(f"{words} {OFF}")
    assert not solved_fields(ranked(f"{words} {OFF}"))


def test_a_layout_that_the_even_split_does_not_fit_is_solved_to_fit():
    words = f"{MEGATRON} recipe.recompute=none"
    assert ranked(f"{words} {OFF}").best(SAFE) is None
    best = ranked(words).best(SAFE)
    counts = stage_counts(best.stage_layers)
    assert best.recompute == "none"
    assert counts[0] < 10 < counts[-2]  # the first stage holds the most micro-batches


def test_a_pinned_recompute_stays_whole_unless_its_counts_are_asked_for():
    words = f"{MEGATRON} recipe.recompute=full"
    assert "stage_recompute" not in solved_fields(ranked(words))
    best = ranked(f"{words} recipe.stage_recompute=auto").best(SAFE)
    assert best.recompute == "full"
    assert 0 < max(stage_counts(best.stage_recompute)) < 10


def test_a_stated_split_is_kept_and_its_recompute_solved():
    ranking = ranked(f"{PIPELINE} recipe.stage_layers=9/10*4/11/11/9")
    assert ranking.recipes.values_of("stage_layers") == {"9/10/10/10/10/11/11/9"}
    assert ranking.best(SAFE).stage_recompute


def test_a_framework_that_cannot_state_its_stages_gets_none():
    assert not solved_fields(ranked(f"{PIPELINE} framework=deepspeed"))


def test_a_sweeps_candidates_have_solved_stages():
    assert solved_fields(ranked(PIPELINE, Ranker.for_sweep))


def test_explain_solves_only_when_asked_and_shows_each_stage():
    assert explained(MEGATRON).estimate.recipe.stage_layers is None
    solved = explained(f"{MEGATRON} recipe.stage_layers=auto recipe.stage_recompute=auto")
    assert solved.estimate.fit == "fits"
    stages = solved.to_json()["stages"]
    assert sum(stage["layers"] for stage in stages) == 80
    assert all(stage["peak_gib"] < stage["memory_limit_gib"] for stage in stages)
    assert {stage["device"] for stage in stages} == {"h100"}


def test_the_faster_pool_takes_more_layers_and_the_stages_take_equally_long():
    ranking = ranked(f"{MIXED} recipe.vpp=1")
    assert all(pp % 3 == 0 for pp in ranking.recipes.values_of("pp"))
    best = ranking.best(SAFE)
    stages = account_of(ranking.problem, best).stages
    layers = {stage.device: stage.layers for stage in stages}
    assert layers["h100"] > 2 * layers["a100-80gb"]
    times_s = [stage.micro_batch_s for stage in stages]
    assert max(times_s) < 1.15 * min(times_s)


def test_the_order_in_which_pools_are_listed_does_not_change_the_answer():
    turned = MIXED.replace("32xh100+64xa100-80gb", "64xa100-80gb+32xh100")
    assert best_s(f"{turned} recipe.vpp=1") == pytest.approx(best_s(f"{MIXED} recipe.vpp=1"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (f"{MEGATRON} recipe.stage_layers=40/40", "each of the pp=8 stages, and has 2"),
        (f"{MEGATRON} recipe.stage_layers=9*8", "add up to model.layers=80, and come to 72"),
        ("model=llama3-8b cluster=h100 recipe.stage_layers=10*3", "=32, and come to 30"),
        (f"{MEGATRON} recipe.stage_layers=10/x", "must have a count of layers for each stage"),
        (f"{MEGATRON} recipe.stage_layers=1*9999", "must have a count of layers for each stage"),
        (f"{MEGATRON} recipe.stage_recompute=11*8 recipe.recompute=full", "has only 10"),
        (f"{MEGATRON} recipe.stage_recompute=1*8 recipe.recompute=none", "needs a recompute mode"),
        (f"{MEGATRON} recipe.stage_recompute=2/1*7 recipe.recompute=full", "one count of layers"),
        (f"{MEGATRON} recipe.stage_devices=h100*8", "needs a mixed cluster"),
        (f"{MIXED} recipe.pp=4", "a pp that is a multiple of 3"),
        (f"{MIXED} recipe.pp=3 recipe.stage_devices=h100/h100/a100-80gb", "puts 64 on h100"),
        (f"{MIXED} recipe.pp=3 recipe.stage_devices=h100/a100/a100", "a100 is none of the pools"),
    ],
)
def test_stages_that_cannot_be_are_refused_with_the_reason(words, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        ranked(words)
