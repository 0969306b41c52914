"""Matrices are dealt out costliest first, and the prior and the search follow the busiest rank."""

import random
from collections import Counter
from functools import cache

import numpy as np
import pytest

from autotune.frameworks.legality import completed
from autotune.inputs.config.request import load_request
from autotune.planning.explain import explain
from autotune.planning.ranker import Ranker
from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.matrix_owners import padding, stepped_in_matrices
from autotune.priors.memory.state import State
from autotune.priors.pipeline import stage_at
from autotune.priors.predict import estimate_recipes
from autotune.priors.time.data_parallel import DataParallel
from autotune.schema.errors import BadInput
from autotune.workload.matrix_owners import MatrixShape, deal

LLAMA = "model=llama3-8b cluster=h100"
MEGATRON = "model=qwen3-32b cluster=h100 cluster.devices=256 framework=megatron"
# A layer's matrices have these FLOPs, in units of 5 x 1024^3.
MLP_FLOPS, LAYER_FLOPS = 1024, 3 * 1024 + 2 * 384 + 2 * 18


def account(words, **fields):
    fields = {"optimizer": "muon", "micro_batch": 1, **fields}
    recipe = [f"recipe.{name}={str(value).lower()}" for name, value in fields.items()]
    return explain(load_request([*words.split(), *recipe])).account


def optimizer_s(words, **fields):
    return account(words, **fields).time_s["optimizer"]


def counts_by_rank(groups):
    return [dict(group.counts) for group in groups for _ in group.ranks]


@pytest.mark.parametrize("balanced", [False, True])
def test_serving_equal_ranks_together_is_dealing_one_matrix_at_a_time(balanced):
    def cost(shape):
        return shape.newton_schulz_flops if balanced else shape.elements

    draw = random.Random(0).randint
    for _ in range(200):
        counts = {MatrixShape.of(draw(1, 9), draw(1, 9)): draw(0, 40) for _ in range(draw(0, 5))}
        ranks = draw(1, 20)
        loads, owned = [0] * ranks, [Counter() for _ in range(ranks)]
        for shape in sorted(Counter(counts).elements(), key=lambda shape: (-cost(shape), shape)):
            least = loads.index(min(loads))
            loads[least] += cost(shape)
            owned[least][shape] += 1
        assert counts_by_rank(deal(counts, ranks, balanced=balanced)) == owned


def test_a_square_matrix_costs_more_than_a_thin_one_of_its_size():
    square, thin = MatrixShape.of(8, 8), MatrixShape.of(64, 1)
    counts = {square: 1, thin: 3}
    assert counts_by_rank(deal(counts, 2, balanced=True)) == [{square: 1}, {thin: 3}]
    assert counts_by_rank(deal(counts, 2, balanced=False)) == [{thin: 2}, {thin: 1, square: 1}]


@pytest.mark.parametrize("balanced", [False, True])
def test_more_ranks_than_matrices_still_wait_for_one_whole_matrix(balanced):
    def dealt_s(devices):
        return optimizer_s(f"{LLAMA} cluster.devices={devices}", zero=1, balanced_muon=balanced)

    assert dealt_s(1024) == pytest.approx(dealt_s(256), rel=0.01)
    on_one_rank_s = optimizer_s(LLAMA, zero=0)
    assert dealt_s(256) == pytest.approx(on_one_rank_s * MLP_FLOPS / (32 * LAYER_FLOPS), rel=0.05)


def test_the_owner_of_the_largest_matrix_decides_memory_once_ranks_outnumber_matrices():
    momentum_bytes, adamw_bytes = 4 * 4096 * 14336, 8 * 4096 * 128256  # of the embedding
    for devices in (256, 1024):
        [stage] = account(f"{LLAMA} cluster.devices={devices}", zero=1, balanced_muon=True).stages
        assert stage.memory_bytes["optimizer"] == pytest.approx(
            momentum_bytes + adamw_bytes, rel=1e-4
        )


@cache
def megatron_problem():
    return load_request(MEGATRON.split()).problem


def megatron_stage(**fields):
    recipe = completed(megatron_problem(), {"precision": "bf16", "micro_batch": 1, **fields})
    return stage_at(Layouts(megatron_problem(), Recipes.of([recipe])), 0)


# The counts are from Megatron-Core 0.21's `_compute_per_buffer_param_layout`, without buckets.
@pytest.mark.parametrize(
    ("layout", "padded_by", "most_owned"),
    [
        ({"tp": 8}, 0, 121_896_960),
        ({"tp": 2, "pp": 4}, 293_601_280, 131_072_000),
        ({"tp": 1}, 35_903_242_240, 262_144_000),
        ({"tp": 4, "pp": 2, "vpp": 8, "pp_schedule": "interleaved"}, 12_876_513_280, 524_288_000),
    ],
    ids=str,
)
def test_megatron_pads_each_chunks_shards_to_the_largest(layout, padded_by, most_owned):
    stage = megatron_stage(optimizer="muon", **layout)
    assert padding(stage).whole == pytest.approx(padded_by, rel=1e-3)
    assert stepped_in_matrices(stage, 0) == pytest.approx(most_owned, rel=1e-3)
    # A weight has two bytes, and its gradient four.
    assert State(stage).buffers == pytest.approx(6 * padded_by, rel=1e-3)


def test_megatrons_padding_is_sent_too_and_its_compact_layout_all_reduces():
    def traffic_s(**fields):
        return DataParallel(megatron_stage(**fields)).collectives_s()

    muon = {"optimizer": "muon"}
    assert traffic_s(tp=8, **muon) == pytest.approx(traffic_s(tp=8))
    # These buffers grow 4.1 times, and the collectives' latency stays.
    chunks = {"tp": 4, "pp": 2, "vpp": 8, "pp_schedule": "interleaved"}
    assert 3 < traffic_s(**chunks, **muon) / traffic_s(**chunks) < 4.15
    # Four bytes go round twice and two once, where each went once.
    compact_s = traffic_s(tp=8, balanced_muon=False, **muon)
    assert compact_s / traffic_s(tp=8) == pytest.approx(10 / 6, rel=0.1)


def test_a_plan_leaves_megatrons_default_layout_where_its_padding_does_not_fit():
    words = f"{MEGATRON} recipe.optimizer=muon recipe.tp=4 recipe.pp=2 recipe.vpp=8 recipe.cp=1"
    request = load_request(words.split())
    ranking = Ranker.for_plan(request).rank(request.problem, request.axes, 0.5)
    fitting = ranking.recipes.take(np.flatnonzero(ranking.estimates.fit_probability > 0.5))
    assert fitting.values_of("balanced_muon") == {False}


def test_balancing_shares_out_the_work_of_sharded_weights_and_pays_for_its_traffic():
    replicated_s, dealt_s = (optimizer_s(LLAMA, zero=zero) for zero in (0, 1))
    assert optimizer_s(LLAMA, zero=3) > 6 * dealt_s
    assert dealt_s < optimizer_s(LLAMA, zero=3, balanced_muon=True) < 1.2 * dealt_s
    assert dealt_s < optimizer_s(LLAMA, zero=0, balanced_muon=True) < replicated_s / 3


def test_hybrid_sharding_deals_within_a_shard_group():
    on_two_nodes_s = optimizer_s(
        f"{LLAMA} cluster.devices=16", zero=3, shard_group=8, balanced_muon=True
    )
    assert on_two_nodes_s == pytest.approx(optimizer_s(LLAMA, zero=3, balanced_muon=True))


def test_only_balancing_takes_the_built_in_trainers_stacks_of_experts_apart():
    words = "model=qwen3-30b-a3b cluster=h100 cluster.devices=1024"
    # A rank's 144 stacks leave most of the ranks idle.
    assert optimizer_s(words, zero=1) > 3 * optimizer_s(words, zero=1, balanced_muon=True)


def test_each_of_megatrons_tp_ranks_orthogonalises_the_whole_matrix():
    words = f"{LLAMA} framework=megatron"
    one, split = (optimizer_s(words, zero=0, tp=tp, balanced_muon=False) for tp in (1, 8))
    assert split == pytest.approx(one, rel=0.1)


def test_deepspeed_never_has_every_rank_step_every_matrix_of_a_partition():
    times_s = [optimizer_s(f"{LLAMA} framework=deepspeed", zero=zero) for zero in range(4)]
    assert times_s[1] == times_s[2] == pytest.approx(times_s[0] / 8)
    assert times_s[2] < times_s[3] < times_s[0] / 3


def test_many_recipes_at_once_are_estimated_as_each_is_alone():
    words = (
        "model=qwen3-30b-a3b cluster=h100 cluster.devices=64 memory=none recipe.micro_batch=1 "
        "recipe.cp=1 recipe.optimizer=adamw,muon recipe.balanced_muon=auto"
    )
    request = load_request(words.split())
    recipes = Ranker.for_plan(request).space(request.problem, request.axes).recipes
    draw = np.random.default_rng(0).choice
    rows = [draw(recipes.rows_with({"balanced_muon": value}), 8) for value in (False, True)]
    recipes = recipes.take(np.concatenate(rows))
    together = estimate_recipes(request.problem, recipes)
    for row, recipe in enumerate(recipes):
        alone = estimate_recipes(request.problem, Recipes.of([recipe]))
        assert together.step_time_s[row] == pytest.approx(alone.step_time_s[0])
        assert together.allocated_bytes[row] == pytest.approx(alone.allocated_bytes[0])


def ranked(words):
    request = load_request(f"{LLAMA} parallelism=data {words}".split())
    return Ranker.for_plan(request).rank(request.problem, request.axes, 0.5)


def test_a_plan_tries_it_unasked_with_muon_alone():
    ranking = ranked("recipe.optimizer=muon recipe.zero=3")
    assert ranking.recipes[int(np.argmin(ranking.estimates.step_time_s))].balanced_muon
    for words in ("recipe.optimizer=muon recipe.balanced_muon=false", "recipe.optimizer=adamw"):
        assert ranked(words).recipes.values_of("balanced_muon") == {False}


def test_it_is_refused_where_deepspeed_shards_another_frameworks_model():
    with pytest.raises(BadInput, match=r"balanced_muon=true is illegal: DeepSpeed deals"):
        account(LLAMA, zero=3, sharding_backend="deepspeed", balanced_muon=True)


def test_it_is_refused_with_another_optimizer_and_in_backward():
    with pytest.raises(BadInput, match=r"balanced_muon=true is illegal.*recipe\.optimizer=muon"):
        account(LLAMA, optimizer="adamw", balanced_muon=True)
    words = f"{LLAMA} job.grad_clip=null job.global_batch=8"
    with pytest.raises(BadInput, match="optimizer_in_backward=true is illegal: balanced_muon=true"):
        account(words, zero=3, balanced_muon=True, optimizer_in_backward=True)
