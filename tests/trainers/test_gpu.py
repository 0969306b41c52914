"""The CUDA and ROCm path. These run wherever torch sees a GPU."""

from dataclasses import replace
from typing import get_args

import pytest
import torch

from autotune.schema.lengths import Lengths
from autotune.schema.recipe import FP8_SCALINGS
from autotune.schema.units import MIB
from autotune.trainers.device import gpu_platform
from autotune.trainers.precision.emulated import emulated_matmul
from autotune.trainers.precision.schemes import SCHEMES, Product
from support.parity import LOSSLESS, curve, legal_recipe, parity_problem, with_cluster
from support.problems import ALIGNED_MODELS, DEEPSEEK, GPT_OSS, MODELS, make_problem, make_run

pytestmark = pytest.mark.skipif(gpu_platform() is None, reason="needs a GPU")

# Wide enough for the fused and grouped kernels.
GPU_MODELS = {
    "mistral": replace(MODELS["qwen"], layers=4, head_dim=16, sliding_window=5),
    "deepseek": replace(DEEPSEEK, hidden=64, head_dim=16, rope_head_dim=8, expert_ffn_hidden=32),
    "gpt-oss": replace(GPT_OSS, hidden=64, head_dim=16, expert_ffn_hidden=32, sliding_window=8),
}


def train(ranks, model="qwen", devices=1, memory_bytes=2048 * MIB, seq_len=16, **recipe):
    if devices > torch.cuda.device_count():
        pytest.skip(f"needs {devices} GPUs")
    problem = make_problem(
        (MODELS | GPU_MODELS)[model],
        devices=devices,
        platform=gpu_platform(),
        memory_bytes=memory_bytes,
        seq_len=seq_len,
        adam_eps=1e-3,
    )
    outcome = ranks.train(make_run(problem, **recipe))
    if recipe.get("tp_overlap"):  # as the workers do
        ranks.restart()
    return outcome


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 1e-2)])
@pytest.mark.parametrize(
    "layout",
    [
        {"recompute": "selective"},
        {"recompute": "full", "zero": 3},
        *({"devices": 2, "zero": zero} for zero in range(4)),
        {"devices": 2, "tp": 2},
        {"devices": 2, "tp": 2, "sequence_parallel": True},
    ],
    ids=str,
)
def test_layout_equals_one_gpu(ranks, model, precision, tolerance, layout):
    outcome = train(ranks, model, micro_batch=2, precision=precision, **layout)
    assert outcome.status == "ok", outcome.traceback
    expected = train(ranks, model, micro_batch=8)
    assert [step.loss for step in outcome.steps] == pytest.approx([step.loss for step in expected.steps], abs=tolerance)


@pytest.mark.parametrize("model", GPU_MODELS)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 1e-2)])
@pytest.mark.parametrize(
    "layout",
    [
        {"recompute": "selective"},
        {"compile": True},
        {"devices": 2, "ep": 2, "zero": 3},
        {"devices": 2, "cp": 2},
        {"devices": 2, "pp": 2},
        {"devices": 2, "pp": 2, "vpp": 2, "pp_schedule": "zero_bubble"},
        {"devices": 2, "tp": 2, "sequence_parallel": True, "tp_overlap": True, "compile": True},
    ],
    ids=str,
)
def test_layout_of_other_layers_equals_one_gpu(ranks, model, precision, tolerance, layout):
    if layout.get("ep") and not GPU_MODELS[model].experts:
        pytest.skip("needs experts")
    if layout.get("tp_overlap") and gpu_platform() != "cuda":
        pytest.skip("needs NVLink")
    test_layout_equals_one_gpu(ranks, model, precision, tolerance, layout)


def this_gpu():
    from autotune.inputs.request import load_request  # the other tests here need torch alone

    return load_request(["cluster=local", "model=tiny"]).problem.cluster


@pytest.mark.parametrize("name", [name for name in SCHEMES if "floor" not in name])
def test_a_native_matmul_agrees_with_emulation(name):
    from autotune.trainers.precision.native import native_matmul

    if this_gpu().emulates(*name.split("-")):
        pytest.skip("needs that format")
    a, b = (torch.randn(rows, 640, device="cuda").bfloat16() for rows in (200, 384))
    for product in get_args(Product):
        results = []
        for matmul in (native_matmul, emulated_matmul):
            torch.manual_seed(0)
            results.append(matmul(name, a, b, product).float())
        # An MI300's own FP8 types have other scales.
        assert (results[0] - results[1]).norm() < (0.1 if torch.version.hip else 0.01) * results[1].norm()


@pytest.mark.parametrize("model", ALIGNED_MODELS)
@pytest.mark.parametrize("layout", [{}, {"recompute": "selective"}, {"compile": True}, {"tp": 2}], ids=str)
@pytest.mark.parametrize(
    "choice",
    [
        *({"precision": "fp8", "scaling": scaling} for scaling in FP8_SCALINGS),
        *({"precision": name} for name in ("fp16", "mxfp8", "mxfp4", "nvfp4")),
        {"precision": "bf16", "master_weights": False},
        {"precision": "bf16", "optimizer": "adamw8bit"},
    ],
    ids=str,
)
def test_a_format_trains_as_fp32_does_natively_or_emulated(ranks, model, layout, choice):
    if (devices := layout.get("tp", 1)) > torch.cuda.device_count():
        pytest.skip(f"needs {devices} GPUs")
    cluster = replace(this_gpu(), devices=devices, devices_per_node=devices)
    problem = replace(parity_problem(ALIGNED_MODELS[model], devices), cluster=cluster, emulate=True)
    losses, expected = (curve(ranks, problem, **vars(legal_recipe(problem, each)))[0] for each in (choice | layout, {}))
    assert losses == pytest.approx(expected, abs=0.15 if "fp4" in choice["precision"] else 0.03)


def test_the_limit_is_enforced_and_the_next_run_starts_clean(ranks):
    large = {"seq_len": 8192, "micro_batch": 8, "precision": "bf16"}
    peak_bytes = train(ranks, **large).figures.peak_bytes
    assert train(ranks, memory_bytes=peak_bytes // 2, **large).status == "oom"
    assert train(ranks, micro_batch=1).figures.peak_bytes < peak_bytes / 2


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 1e-2)])
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("fields", [*LOSSLESS.values(), {"optimizer": "muon"}, {"optimizer": "galore"}], ids=str)
def test_a_memory_strategy_equals_one_gpu(ranks, devices, precision, tolerance, fields):
    if devices > torch.cuda.device_count():
        pytest.skip(f"needs {devices} GPUs")
    problem = parity_problem(GPU_MODELS["mistral"], devices, platform=gpu_platform(), grad_clip=None)
    recipe = legal_recipe(problem, {"precision": precision, "micro_batch": 8 // devices, **fields})
    expected, _ = curve(ranks, with_cluster(problem, devices=1), micro_batch=8, optimizer=recipe.optimizer)
    tolerance = tolerance if recipe.optimizer == "adamw" else 1e-2  # Muon iterates in BF16
    assert curve(ranks, problem, **vars(recipe))[0] == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("adapter", ["none", "lora", "qlora", "dora"])
def test_fine_tuning_in_bf16_follows_fp32(ranks, adapter, packing):
    job = {"adapter": adapter, "lengths": Lengths.assumed(7, 16), "packing": packing}
    problem = parity_problem(GPU_MODELS["mistral"], 1, platform=gpu_platform(), **job)
    losses, _ = curve(ranks, problem, micro_batch=2, precision="bf16")
    assert losses == pytest.approx(curve(ranks, problem, micro_batch=8)[0], abs=1e-2)
