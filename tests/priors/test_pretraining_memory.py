"""The memory of Megatron and torchtitan, against their own loops and their libraries' sources."""

import pytest

from autotune.priors.columns import Recipes, as_float
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations, StageActivations
from autotune.priors.memory.low_precision import quantised_weights_bytes
from autotune.priors.memory.state import State
from autotune.priors.memory.workspaces import cublas_bytes, library_buffers
from autotune.priors.pipeline import stage_at
from autotune.schema.recipe import Recipe
from autotune.schema.units import GIB, MIB
from pretraining.cases import CASES
from pretraining.tracing import tracing_process
from support.exports import install_targets
from support.fake_cuda import guard_cache
from support.requests import problem_of

BY_NAME = {f"{case.target}: {case.name}": case for case in CASES}
# These are from scripts/benchmark_pretraining.py.
TRACED_GIB = {
    "megatron: no dropout": 2.549,
    "megatron: unfused attention": 4.421,
    "megatron: unfused attention, dropout": 6.777,
    "megatron: attention recompute": 3.366,
    "megatron: recompute mlp": 17.990,
    "megatron: Megatron-FSDP": 8.035,
    "megatron: 16-bit gradients": 29.876,
    "megatron: experts, allgather": 4.527,
    "megatron: expert_tp 1 under tp 4": 3.101,
    "megatron: moe_overlap, interleaved": 12.632,
    "megatron: recompute moe": 3.714,
    "megatron: recompute mla_up_proj": 6.544,
    "torchtitan: FSDP": 4.807,
    "torchtitan: experts, selective recompute": 5.008,
}
LLAMA = "model=llama3-8b framework=megatron job.seq_len=1024"
QWEN = "model=qwen3-30b-a3b framework=megatron job.seq_len=1024"
LLAMA_MATRICES = 32 * 218_103_808


def held_by(words, cluster="h100", **fields):
    problem = problem_of(f"{words} cluster={cluster} framework.activation_factor=1")
    layouts = Layouts(problem, Recipes.of([Recipe(**{"precision": "bf16", "zero": 1, **fields})]))
    return StageActivations(stage_at(layouts, 0), Activations(layouts))


def bytes_per_token(words, **fields):
    return as_float(held_by(words, **fields).one_layer) / 1024


@pytest.mark.parametrize("name", TRACED_GIB)
def test_the_prior_agrees_with_what_was_traced(name):
    assert BY_NAME[name].estimated_bytes() / GIB == pytest.approx(TRACED_GIB[name], rel=0.025)


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["megatron: no dropout", "torchtitan: FSDP"])
def test_the_frameworks_own_loop_takes_what_was_traced(name, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", guard_cache())
    install_targets()
    case = BY_NAME[name]
    with tracing_process(case.target, case.run.problem.cluster) as process:
        traced = case.trace(process)
    assert sum(traced.in_step.values()) / GIB == pytest.approx(TRACED_GIB[name], rel=0.01)


def test_dropout_saves_a_byte_for_each_element_of_two_blocks_results():
    assert bytes_per_token(f"{LLAMA} model.dropout=0.1") - bytes_per_token(LLAMA) == 2 * 4096


@pytest.mark.parametrize(
    ("modules", "dropped_elements"),
    [
        ("core_attn", 0),  # flash attention has no scores to drop
        ("moe_act", 8 * 768),
        ("layernorm", 2048),  # attention's is a part of its projection
        ("moe_act+layernorm", 8 * 768 + 2048),
    ],
)
def test_a_recomputed_module_drops_only_its_result(modules, dropped_elements):
    recomputed = bytes_per_token(QWEN, recompute="selective", recompute_modules=modules)
    assert bytes_per_token(QWEN) - recomputed == 2 * dropped_elements


def test_transformer_engine_saves_three_matmuls_inputs_in_fp8():
    in_fp8 = {"precision": "fp8", "scaling": "tensorwise"}
    assert bytes_per_token(LLAMA) - bytes_per_token(LLAMA, **in_fp8) == 2 * 4096 + 14336
    in_torch = f"{LLAMA} framework.layer_library=torch"
    assert bytes_per_token(in_torch) == bytes_per_token(in_torch, **in_fp8)


@pytest.mark.parametrize(
    ("cluster", "fields", "added_bytes"),
    [
        ("h100", {}, 2),
        ("h100", {"fp8_param_gather": True}, 0),
        ("h100", {"bf16_last_layers": 16}, 1),
        ("h100", {"zero": 3}, 0),
        ("b200", {}, 1),
        ("b200", {"fp8_param_gather": True}, -1),
        ("b200", {"precision": "mxfp8", "scaling": None}, 2 + 2 / 32),
    ],
)
def test_transformer_engine_keeps_quantised_weights(cluster, fields, added_bytes):
    held = held_by(LLAMA, cluster, **{"precision": "fp8", "scaling": "tensorwise", **fields})
    assert quantised_weights_bytes(held.stage) == added_bytes * LLAMA_MATRICES


@pytest.mark.parametrize(
    ("words", "cluster", "size_mib"),
    [
        ("model=llama3-8b framework=torchtitan", "h100", 64),
        (LLAMA, "h100", 96),
        (LLAMA, "a100-80gb", 20),
        (QWEN, "h100", 224),
    ],
)
def test_each_library_has_its_own_workspaces(words, cluster, size_mib):
    assert cublas_bytes(held_by(words, cluster).stage) == size_mib * MIB


def test_cuda_graphs_keep_each_layers_input_and_one_backward_pass():
    eager, graphed = held_by(LLAMA), held_by(LLAMA, cuda_graphs=True)
    added_bytes = library_buffers(graphed).total - library_buffers(eager).total
    assert added_bytes == 1024 * 2 * (32 * 4096 + 2 * 14336)


@pytest.mark.parametrize(("expert_tp", "peers"), [(None, 2), (1, 4), (4, 1)])
def test_the_ranks_that_experts_leave_over_hold_copies_of_them(expert_tp, peers):
    layouts = held_by(QWEN, tp=4, ep=2, expert_tp=expert_tp).stage.layouts
    assert layouts.expert_peers == layouts.expert_shards == peers


AWARE = {"precision_aware_optimizer": True}


@pytest.mark.parametrize(
    ("settings", "bytes_per_parameter"),
    [
        ({}, 12),
        (AWARE, 10),
        (AWARE | {"optimizer_state_dtype": "bf16"}, 6),
        (AWARE | {"optimizer_state_dtype": "fp8"}, 4),
        # A master weight has a remainder only beside a BF16 weight that the kernel itself writes.
        (AWARE | {"precision": "fp16"}, 12),
        (AWARE | {"precision": "fp8", "scaling": "blockwise", "optimizer_state_dtype": "bf16"}, 8),
        ({"offload": "optimizer"}, 0),
        ({"offload": "optimizer", "offload_share": 0.25}, 9),
    ],
)
def test_the_optimizers_state_on_the_device(settings, bytes_per_parameter):
    problem = problem_of(f"{LLAMA} cluster=h100")
    recipe = Recipe(**{"zero": 1, "precision": "bf16"} | settings)
    state = State(stage_at(Layouts(problem, Recipes.of([recipe])), 0))

    parameters = problem.model.parameters
    assert as_float(state.optimizer) == pytest.approx(bytes_per_parameter * parameters / 8)
    # Megatron's buffer of gradients stays where it is.
    assert as_float(state.gradients) == pytest.approx(4 * parameters)
