"""A trace has the peak memory and the collectives of the same run on real ranks."""

import random
from collections import Counter
from dataclasses import asdict, replace

import pytest

from autotune.rules.proxies import untraceable
from autotune.schema.errors import BadInput
from support.grids import TRACED_MODELS, TRACES, deep_problem
from support.parity import drawn_recipe, legal_recipe, parity_problem
from support.problems import ALIGNED_MODELS, DEEP_MODELS, LLAMA, make_run
from support.proxies import collectives_of_first_rank, trace_of

heavy = pytest.mark.heavy


def assert_traces_the_real_peak(ranks, problem, recipe):
    run = make_run(problem, steps=3, **asdict(recipe))
    traced_bytes = trace_of(ranks, run).fullest.peak_bytes
    # A thread of gloo's that lets go of a tensor late adds it to that one run's peak.
    real_bytes = []
    for _ in range(3):
        real_bytes.append(ranks.last_warm_up_step(run).peak_bytes)
        if min(real_bytes) <= 1.01 * traced_bytes:
            break
    assert traced_bytes == pytest.approx(min(real_bytes), rel=0.01), recipe


@pytest.mark.parametrize("case", TRACES.params())
def test_the_traced_peak_is_the_real_one(ranks, case):
    assert_traces_the_real_peak(ranks, *TRACES.run_of(case))


@heavy
@pytest.mark.parametrize(
    "fields",
    [{"pp": 2, "vpp": 2, "pp_schedule": "zero_bubble"}, {"zero": 1, "offload": "optimizer"}],
    ids=str,
)
def test_the_traced_peak_is_real_where_gradients_outweigh_activations(ranks, fields):
    problem = deep_problem(
        replace(TRACED_MODELS["llama"], layers=4, vocab=2048), 2, seq_len=8, global_batch=6
    )
    recipe = legal_recipe(problem, fields | {"precision": "bf16", "micro_batch": 1})
    assert_traces_the_real_peak(ranks, problem, recipe)


@heavy
@pytest.mark.parametrize(("layers", "recomputed"), [("7/1", "2/0"), ("0/8", "0/5")])
def test_the_traced_peak_is_real_for_uneven_stages(ranks, layers, recomputed):
    problem = deep_problem(replace(TRACED_MODELS["llama"], layers=8), 2)
    stages = {"pp": 2, "stage_layers": layers, "recompute": "full", "stage_recompute": recomputed}
    assert_traces_the_real_peak(ranks, problem, legal_recipe(problem, stages))


@heavy
@pytest.mark.parametrize("seed", range(4))
def test_the_traced_peak_is_real_for_any_legal_recipe(ranks, seed):
    model = list(TRACED_MODELS.values())[seed]
    problem = replace(deep_problem(model, 4, global_batch=8), emulate=False)
    generator = random.Random(seed)
    recipe = drawn_recipe(problem, generator)
    while untraceable(problem, recipe):
        recipe = drawn_recipe(problem, generator)
    assert_traces_the_real_peak(ranks, problem, recipe)


@heavy
@pytest.mark.parametrize(
    "job",
    [{"adapter": "lora"}, {"adapter": "qlora"}, {"expert_imbalance": 3.0}],
    ids=lambda job: "=".join(map(str, *job.items())),
)
def test_the_traced_peak_is_real_for_other_jobs(ranks, job):
    problem = deep_problem(TRACED_MODELS["llama" if "adapter" in job else "deepseek"], 2, **job)
    assert_traces_the_real_peak(
        ranks, problem, legal_recipe(problem, {"ep": 2} if problem.model.experts else {})
    )


@heavy
@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_the_traced_peak_is_real_for_low_precisions(ranks, precision):
    problem = deep_problem(replace(ALIGNED_MODELS["gpt2"], learned_positions=64), 2, global_batch=8)
    assert_traces_the_real_peak(ranks, problem, legal_recipe(problem, {"precision": precision}))


@heavy
@pytest.mark.parametrize(
    "fields", [{"zero": 3, "ep": 2}, {"zero": 3, "tp": 2, "sequence_parallel": True}], ids=str
)
def test_the_collectives_are_those_of_a_real_step_at_full_depth(ranks, fields):
    model = TRACED_MODELS["deepseek" if "ep" in fields else "llama"]
    problem = deep_problem(model, 2 * fields.get("tp", 1), expert_imbalance=1.0, global_batch=20)
    run = make_run(problem, **asdict(legal_recipe(problem, fields)))
    traced = Counter()
    for collective in trace_of(ranks, run).stages[0].collectives:
        traced[collective.kind] += collective.calls
    assert traced == collectives_of_first_rank(ranks, run)


def test_the_categories_of_a_default_run_are_its_state_and_activations(ranks):
    problem = deep_problem(TRACED_MODELS["llama"], 1, global_batch=16)
    [stage] = trace_of(ranks, make_run(problem, micro_batch=8)).stages
    weight_bytes = 4 * problem.model.parameters
    assert stage.memory_bytes["weights"] == pytest.approx(weight_bytes, rel=0.01)
    assert stage.memory_bytes["optimizer"] == pytest.approx(2 * weight_bytes, rel=0.01)
    assert stage.memory_bytes["gradients"] == pytest.approx(weight_bytes, rel=0.01)
    [smaller] = trace_of(ranks, make_run(problem, micro_batch=4)).stages
    assert stage.memory_bytes["activations"] == pytest.approx(
        2 * smaller.memory_bytes["activations"], rel=0.02
    )
    assert not stage.collectives


@pytest.mark.parametrize(
    ("platform", "fields"),
    [
        ("cuda", {"tp": 4, "pp": 2, "zero": 1, "precision": "bf16"}),
        pytest.param("cuda", {"zero": 3, "precision": "fp8", "scaling": "rowwise"}, marks=heavy),
        pytest.param(
            "rocm", {"zero": 3, "precision": "bf16", "offload": "activations"}, marks=heavy
        ),
    ],
    ids=str,
)
def test_a_job_for_many_gpus_is_traced_without_one(ranks, platform, fields):
    model = replace(
        LLAMA,
        layers=40,
        hidden=8192,
        heads=64,
        kv_heads=8,
        head_dim=128,
        ffn_hidden=28672,
        vocab=128256,
    )
    problem = parity_problem(
        model, 512, seq_len=4096, global_batch=1024, platform=platform, devices_per_node=8
    )
    problem = replace(problem, cluster=replace(problem.cluster, formats=("fp32", "bf16", "fp8")))
    recipe = legal_recipe(problem, fields)
    stages = trace_of(ranks, make_run(problem, **asdict(recipe))).stages
    sharing = 512 // recipe.pp if recipe.zero == 3 else recipe.tp
    weight_bytes = sum(stage.memory_bytes["weights"] for stage in stages)
    assert weight_bytes == pytest.approx(4 * model.parameters / sharing, rel=0.05)


@pytest.mark.parametrize(
    ("fields", "job", "named"),
    [
        ({"compile": True}, {}, "compile=true"),
        ({}, {"expert_imbalance": None}, "job.expert_imbalance=null"),
    ],
)
def test_what_cannot_be_traced_is_named(ranks, fields, job, named):
    with pytest.raises(BadInput, match=named):
        trace_of(ranks, make_run(parity_problem(DEEP_MODELS["deepseek"], 1, **job), **fields))
