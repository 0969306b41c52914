"""A stage costs the layers that it holds, and the worst stage is always among those estimated."""

from dataclasses import replace

import numpy as np
import pytest

from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.peak import StageMemory
from autotune.priors.pipeline import stage_at
from autotune.priors.predict import estimate_recipes
from autotune.priors.time.step import step_time
from autotune.priors.time.work import step_work
from autotune.schema.recipe import SIMPLEST
from support.requests import explained, problem_of

LONG = (
    "model=llama3-8b cluster=h100 framework=megatron job.seq_len=131072 job.global_batch=64 "
    "recipe.pp=8 recipe.recompute=full"
)
MIXED = "model=deepseek-v3 model.layers=22 model.sliding_window=256 model.full_attention_layers=3"


def attention_s(words):
    return explained(words).account.time_s["attention"]


def test_the_slowest_stage_has_one_whole_layer_of_full_attention_and_not_half_of_one():
    windowed = f"{LONG} model.sliding_window=1024"
    # Every other stage of four layers has one of the four full layers.
    expected_s = (attention_s(LONG) + 3 * attention_s(windowed)) / 4
    assert attention_s(f"{windowed} model.full_attention_layers=4") == pytest.approx(expected_s)


def test_dense_layers_weigh_only_on_the_stage_that_holds_them():
    words = "model=deepseek-v3 model.layers=12 cluster=h100 framework=megatron recipe.pp=4"
    explanation = explained(words)
    stack = explanation.estimate.problem.model.stack
    weights = [stage.memory_bytes["weights"] for stage in explanation.account.stages]
    assert weights[0] == pytest.approx(
        2 * (stack.embedding.parameters + 3 * stack.layers[0].parameters)
    )
    assert weights[1] == pytest.approx(2 * 3 * stack.layers[-1].parameters)


def test_layers_that_stay_in_bf16_slow_the_last_stage_and_so_the_pipeline():
    words = "model=llama3-8b cluster=h100 framework=megatron recipe.pp=4"
    half_quantised = explained(f"{words} recipe.precision=fp8 recipe.bf16_last_layers=8")
    matmul_s = explained(words).account.time_s["matmul"]
    assert half_quantised.account.time_s["matmul"] == pytest.approx(matmul_s)


def test_a_stage_without_layers_has_finite_weights_under_qlora():
    words = "model=llama3.2-1b model.layers=4 cluster=h100 job.adapter=qlora framework=nanotron"
    stage = stage_at(Layouts(problem_of(words), Recipes.of([replace(SIMPLEST, pp=4)])), 2)
    assert stage.layers == 0
    assert np.isfinite(stage.bytes_per_weight)


@pytest.mark.parametrize("framework", ["native", "megatron", "nanotron"])
@pytest.mark.parametrize("model", [MIXED, "model=smollm2-135m"])
@pytest.mark.parametrize(("pp", "vpp"), [(4, 1), (4, 2), (8, 1)])
def test_no_stage_that_is_skipped_is_fuller_or_slower(model, framework, pp, vpp):
    problem = problem_of(
        f"{model} framework={framework} cluster=h100 cluster.devices=16 job.seq_len=1024 "
        "job.global_batch=32"
    )
    base = replace(SIMPLEST, pp=pp, vpp=vpp, pp_schedule="interleaved" if vpp > 1 else "1f1b")
    recipes = Recipes.of(
        [
            replace(base, micro_batch=micro_batch, zero=zero, recompute=recompute, fused_loss=True)
            for micro_batch in (1, 2)
            for zero in (0, 2)
            for recompute in ("none", "selective", "full")
        ]
    )
    layouts = Layouts(problem, recipes)
    stages = [stage_at(layouts, index) for index in range(pp)]
    peaks = [StageMemory(stage, Activations(layouts)).allocated_bytes for stage in stages]
    step_s = step_time(step_work(layouts, stages), problem.framework).total

    estimates = estimate_recipes(problem, recipes)
    assert estimates.allocated_bytes == pytest.approx(np.max(peaks, axis=0))
    assert estimates.step_time_s == pytest.approx(step_s)


def test_each_stage_is_estimated_on_its_own_device():
    problem = problem_of("model=llama3-8b cluster=h100 framework=megatron")
    slower = problem_of("model=llama3-8b cluster=a100-80gb framework=megatron")
    recipes = Recipes.of([replace(SIMPLEST, pp=2)])

    def matmul_s(problem, last_cluster):
        layouts = Layouts(problem, recipes)
        stages = [stage_at(layouts, 0), replace(stage_at(layouts, 1), cluster=last_cluster)]
        return step_time(step_work(layouts, stages), problem.framework)["matmul"]

    assert matmul_s(problem, slower.cluster) == pytest.approx(matmul_s(slower, slower.cluster))
    assert matmul_s(problem, slower.cluster) > 2 * matmul_s(problem, problem.cluster)


def test_the_built_in_trainers_stages_are_those_that_it_runs_whatever_the_profile_says():
    words = "model=llama3.2-1b cluster=h100 recipe.pp=2 framework.stage_split=layers"
    assert [stage.layers for stage in explained(words).account.stages] == [10, 6]


EVEN = "model=llama3-8b cluster=h100 framework=megatron recipe.pp=4"
POOLS = "model=llama3-8b framework=megatron job.global_batch=64 cluster=8xh100+8xa100-80gb"


def test_stating_the_frameworks_own_stages_changes_no_figure():
    stated = explained(
        f"{EVEN} recipe.stage_layers=8*4 recipe.recompute=full recipe.stage_recompute=8*4"
    )
    assert stated.account == explained(f"{EVEN} recipe.recompute=full").account


def test_each_stage_pays_and_saves_for_the_layers_that_it_recomputes():
    words = "model=llama3-8b cluster=h100 recipe.pp=4 recipe.stage_layers=8*4"
    none, full, mixed = (
        explained(f"{words} {recompute}").account.stages
        for recompute in (
            "recipe.recompute=none",
            "recipe.recompute=full",
            "recipe.recompute=full recipe.stage_recompute=8/4/0/0",
        )
    )
    assert [stage.recomputed_layers for stage in mixed] == [8, 4, 0, 0]
    for stage, alike in ((mixed[0], full[0]), (mixed[2], none[2])):
        assert stage.peak_bytes == pytest.approx(alike.peak_bytes)
        assert stage.micro_batch_s == pytest.approx(alike.micro_batch_s)
    assert full[1].peak_bytes < mixed[1].peak_bytes < none[1].peak_bytes
    halfway_s = (none[1].micro_batch_s + full[1].micro_batch_s) / 2
    assert mixed[1].micro_batch_s == pytest.approx(halfway_s, rel=0.005)


def test_a_middle_stage_with_the_most_layers_sets_the_time_and_the_peak():
    uneven = explained(f"{EVEN} recipe.stage_layers=4/6/18/4")
    prediction, stages = uneven.estimate.prediction, uneven.account.stages
    assert prediction.peak_bytes == pytest.approx(stages[2].peak_bytes)
    assert prediction.step_time_s > 32 * stages[2].micro_batch_s
    assert uneven.account.time_s["optimizer"] > 1.5 * explained(EVEN).account.time_s["optimizer"]


def test_a_stage_on_a_pool_is_as_on_a_cluster_of_only_that_kind():
    mixed = explained(f"{POOLS} recipe.pp=2").account.stages
    for index, device in enumerate(["h100", "a100-80gb"]):
        words = f"{POOLS.partition(' cluster=')[0]} cluster={device} cluster.devices=16 recipe.pp=2"
        assert mixed[index] == explained(words).account.stages[index]


def test_only_the_pipeline_waits_for_the_link_between_pools_unless_a_stage_is_spread():
    def slowed_by(recipe):
        fast, slow = (
            explained(f"{POOLS} cluster.pool_link_gbps_per_node={gbps} {recipe}").account.time_s
            for gbps in (100, 10)
        )
        return {name for name in fast if slow[name] > 1.001 * fast[name]}

    assert slowed_by("recipe.pp=2") == {"pp", "bubble"}
    assert slowed_by("recipe.pp=1 recipe.stage_devices=h100+a100-80gb") == {"dp"}


def test_a_spread_stage_keeps_the_pace_of_its_slowest_replica():
    [spread] = explained(f"{POOLS} recipe.pp=1 recipe.stage_devices=h100+a100-80gb").account.stages
    [slow] = explained(f"{POOLS.partition(' cluster=')[0]} cluster=a100-80gb").account.stages
    assert spread.micro_batch_s == pytest.approx(slow.micro_batch_s)


def test_megatron_recomputes_whole_layers_and_one_count_of_them_in_every_chunk():
    words = "model=llama3-8b cluster=h100 framework=megatron recipe.pp=4 recipe.recompute=full"

    def recompute_s(more):
        return explained(f"{words} {more}").account.time_s["recompute"]

    # Three quarters of a chunk of two layers is both of them.
    assert recompute_s("recipe.vpp=4 recipe.recompute_share=0.75") == recompute_s("recipe.vpp=4")
    assert recompute_s("recipe.vpp=2 recipe.recompute_share=0.75") == pytest.approx(
        0.75 * recompute_s("recipe.vpp=2")
    )
