"""Exports take two steps of their framework's own loop on fake tensors, at their real widths."""

from dataclasses import replace

import pytest

from autotune.frameworks.legality import check_exportable, completed
from autotune.tuning.runners.script_trace.process import TracedRank
from pretraining.tracing import trace_export, tracing_process
from support.exports import install_targets
from support.fake_cuda import guard_cache
from support.large_jobs import GPT_OSS, LONG_CONTEXT
from support.requests import request_of

pytestmark = pytest.mark.heavy

DEEPSEEK = (
    "model=deepseek-v3 model.layers=3 model.dense_layers=1 cluster=h100 cluster.devices=128 "
    "job.seq_len=4096 job.global_batch=128"
)
BF16_BYTES = 2


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_DIR", guard_cache())
    install_targets()


def run_of(words, **fields):
    request = request_of(words)
    recipe = completed(request.problem, {"precision": "bf16", **fields})
    check_exportable(request.problem, recipe)
    return replace(request.run(recipe), problem=request.problem)


def traced(process, run, rank=0):
    result = trace_export(process, run, rank)
    assert isinstance(result, TracedRank), result
    return result


def test_megatron():
    long = run_of(f"{LONG_CONTEXT} model.layers=3 framework=megatron", tp=8, cp=16, zero=3)
    uneven = run_of(f"{DEEPSEEK} framework=megatron", pp=2, stage_layers="2/1", ep=64)
    with tracing_process("megatron", long.problem.cluster) as process:
        at_start = traced(process, long).at_start
        last_stage = traced(process, uneven, rank=127)
    # Built whole, a rank's eighth of the weights would be on the device before FSDP shards it.
    assert at_start["weights"] < long.problem.model.parameters * BF16_BYTES / 8 / 4
    assert sum(at_start.values()) < long.problem.cluster.memory_bytes
    assert sum(last_stage.at_peak.values()) < uneven.problem.cluster.memory_bytes


def test_torchtitan_0_4():
    short_gpt_oss = f"{GPT_OSS} model.layers=2 model.full_attention_layers=1 job.global_batch=64"
    runs = [
        run_of(f"{DEEPSEEK} framework=torchtitan", ep=64),
        run_of(f"{short_gpt_oss} cluster=h100 framework=torchtitan", ep=8),
    ]
    with tracing_process("torchtitan", runs[0].problem.cluster, "torchtitan-0.4") as process:
        for run in runs:
            weights = traced(process, run).in_step["weights"]
            fp32_shard = 4 * run.problem.model.parameters / run.problem.cluster.devices
            assert weights >= fp32_shard
