"""The prior's memory, a trace and a slice know that each rank owns other matrices."""

from dataclasses import asdict, replace

import pytest

from autotune.inputs.config.request import load_request
from autotune.planning.explain import explain
from autotune.priors.proxies.step_time import StageProjection
from autotune.rules.proxies import untraceable
from autotune.schema.recipe import Recipe
from support.parity import legal_recipe, parity_problem
from support.problems import LLAMA, make_run
from support.proxies import slice_of

BALANCED = {"optimizer": "muon", "balanced_muon": True}


def test_an_owner_keeps_the_momentum_of_a_whole_matrix():
    def state_bytes(words):
        words = f"model=llama3-8b cluster=h100 cluster.devices=256 recipe.micro_batch=1 {words}"
        request = load_request([*words.split(), "recipe.optimizer=muon"])
        return explain(request).account.fullest.memory_bytes["optimizer"]

    largest, in_layers = 4096 * 14336, 32 * 4096 * (3 * 14336 + 2 * 4096 + 2 * 1024)
    saved_bytes = state_bytes("recipe.zero=0") - state_bytes(
        "recipe.zero=0 recipe.balanced_muon=true"
    )
    assert saved_bytes == pytest.approx(4 * (in_layers - largest), rel=1e-3)
    # Under ZeRO-1, one rank also has AdamW's two moments of a whole embedding.
    assert state_bytes("recipe.zero=1") == pytest.approx(4 * largest + 8 * 128256 * 4096, rel=1e-3)


def test_a_trace_says_why_it_cannot_follow():
    assert "balanced_muon=true" in untraceable(parity_problem(LLAMA, 2), Recipe(**BALANCED))


@pytest.mark.heavy
def test_a_slices_step_grows_with_depth_only_once_every_rank_has_a_matrix(ranks):
    problem = parity_problem(
        replace(LLAMA, layers=4, hidden=128, ffn_hidden=256, head_dim=16), 64, global_batch=64
    )
    recipe = legal_recipe(problem, BALANCED | {"zero": 3, "micro_batch": 1})
    measured = slice_of(ranks, make_run(problem, **asdict(recipe)))
    assert {call.kind for call in measured.optimizer.collectives} == {"all_reduce", "all_to_all"}

    def optimizer_s(layers):
        deeper = replace(problem, model=replace(problem.model, layers=layers))
        return StageProjection(deeper, recipe, [measured]).of_stage(0)["optimizer"]

    assert optimizer_s(8) == pytest.approx(optimizer_s(4), rel=0.1)
    assert optimizer_s(256) == pytest.approx(2 * optimizer_s(128), rel=0.1)
