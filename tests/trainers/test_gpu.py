"""The CUDA and ROCm path. These run wherever torch sees a GPU."""

from dataclasses import replace

import pytest
import torch

from autotune.schema.units import MIB
from autotune.trainers.device import gpu_platform
from support.problems import DEEPSEEK, GPT_OSS, MODELS, make_problem, make_run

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


def test_the_limit_is_enforced_and_the_next_run_starts_clean(ranks):
    large = {"seq_len": 8192, "micro_batch": 8, "precision": "bf16"}
    peak_bytes = train(ranks, **large).figures.peak_bytes
    assert train(ranks, memory_bytes=peak_bytes // 2, **large).status == "oom"
    assert train(ranks, micro_batch=1).figures.peak_bytes < peak_bytes / 2
