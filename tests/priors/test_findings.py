import re

import optuna
import pytest

from autotune.priors.sizing import SIZING_RULES
from autotune.schema.observer import Observer
from autotune.search.sampler import BeliefSampler
from autotune.tuning.preflight import find_candidates
from support.large_jobs import NVIDIA_H100_LAYOUT
from support.requests import explained, request_of, step_s

GPT = "model=gpt3-2.7b cluster=a100-80gb recipe.zero=1"
LLAMA = "model=llama3-8b cluster=h100 framework=megatron"
MOE = "model=qwen3-30b-a3b cluster=h200 cluster.devices=32 framework=megatron"
HYBRID = "model=nemotron-h-56b cluster=h200 framework=megatron"
BROKEN = {
    "vocab_alignment": GPT,
    "ffn_alignment": f"{LLAMA} model.ffn_hidden=10922",
    "hidden_alignment": f"{LLAMA} model.hidden=4100 model.head_dim=128",
    "head_size": GPT,
    "scan_alignment": (
        f"{HYBRID} model.layer_pattern=M-M* model.mamba_heads=252 model.mamba_groups=1"
    ),
    "unlike_stages": f"{HYBRID} model.layer_pattern=MMM*---- recipe.pp=4",
    "wave_quantisation": (
        f"{GPT} job.seq_len=1024 model.ffn_hidden=10496 recipe.compile=true framework.launch_us=1"
    ),
    "small_micro_batch": f"{GPT} job.seq_len=256",
    "tp_across_nodes": f"{LLAMA} cluster.devices=16 recipe.tp=16",
    "tp_too_large": f"{LLAMA} recipe.tp=8",
    "partial_mesh": "model=llama3-8b cluster=mi300x framework=megatron recipe.tp=2",
    "tp_overlap": f"{LLAMA} recipe.tp=4 recipe.micro_batch=2",
    "long_sequence": f"{LLAMA} job.seq_len=16384 recipe.tp=8",
    "pipeline_bubble": f"{LLAMA} recipe.pp=8 job.global_batch=8",
    "uneven_stages": f"{LLAMA} model.layers=30 recipe.pp=4",
    "needless_sharding": f"{LLAMA} cluster=h200 recipe.zero=3",
    "ep_across_nodes": f"{MOE} recipe.ep=32",
    "split_experts": f"{MOE} recipe.tp=8 recipe.micro_batch=4",
    "expert_tile_padding": f"{MOE} job.seq_len=1024 recipe.ep=4",
    "needless_recompute": f"{GPT} recipe.recompute=full",
    "slow_attention_kernel": f"{GPT} recipe.attention_kernel=math",
    "muon_balance": "model=llama3-8b cluster=h100 recipe.zero=3 recipe.optimizer=muon",
    "unfused_kernels": GPT,
    "low_precision_alignment": (
        f"{LLAMA} model.ffn_hidden=14400 recipe.precision=fp8 recipe.scaling=blockwise"
    ),
    "low_precision_overhead": "model=gpt2 cluster=h100 recipe.precision=fp8",
}


@pytest.mark.parametrize("rule", SIZING_RULES)
def test_a_rules_cost_is_the_time_models_difference_once_its_fix_is_typed(rule):
    words = BROKEN[rule]
    [finding] = (finding for finding in explained(words).findings if finding.rule == rule)
    assert step_s(words) / step_s(f"{words} {' '.join(finding.fix)}") - 1 == pytest.approx(
        finding.gain
    )
    assert finding.gain > 0


def test_experts_across_nodes_are_told_of_deepep_unless_they_have_its_like():
    def fix(words):
        findings = explained(f"{NVIDIA_H100_LAYOUT} {words}").findings
        return next(finding.fix for finding in findings if finding.rule == "ep_across_nodes")

    assert fix("framework=megatron recipe.moe_dispatcher=alltoall") == (
        "recipe.moe_dispatcher=deepep",
    )
    assert "dispatcher" not in str(fix("framework=megatron recipe.moe_dispatcher=hybridep"))


def test_an_odd_vocabulary_is_named_with_its_fix_and_a_padded_one_is_not():
    assert any(
        re.fullmatch(r"vocab 50257 is odd: pad to 50304, \+[4-9]%", finding.message)
        for finding in explained(GPT).findings
    )
    for words in (
        f"{GPT} model.vocab=50304",
        f"{GPT} framework=megatron",
    ):  # Megatron pads it itself
        assert "vocab_alignment" not in {finding.rule for finding in explained(words).findings}


def test_a_fix_that_would_not_fit_is_not_offered():
    def rules(memory):
        words = (
            "model=llama3-8b cluster=h100 recipe.zero=3 recipe.recompute=full job.seq_len=8192 "
            f"cluster.memory={memory}"
        )
        return {finding.rule for finding in explained(words).findings}

    assert "needless_recompute" in rules("80GiB") - rules("36GiB")


def first_choice(words):
    """The sampler's, as (tp, micro_batch)."""
    request = request_of(
        f"model=llama3-8b cluster.memory=1TiB memory=none parallelism=none recipe.zero=0 {words}"
    )
    sampler = BeliefSampler(find_candidates(request, Observer()).surrogate)
    params = optuna.create_study(sampler=sampler).ask(sampler.distributions).params
    return params["tp"], params["micro_batch"]


def test_a_width_that_tp_would_misalign_moves_that_trial_down_the_order():
    words = (
        "cluster=a100-80gb recipe.tp=1,2 recipe.micro_batch=1,16 job.seq_len=512 "
        "job.global_batch=128 framework.exposed_share=1"
    )
    assert first_choice(f"{words} model.ffn_hidden=14336") == (2, 16)
    assert first_choice(f"{words} model.ffn_hidden=14344") == (1, 16)


def test_a_pair_of_ranks_on_a_mesh_moves_down_the_order():
    words = (
        "cluster=a100-80gb recipe.tp=1,2 recipe.micro_batch=1,16 job.seq_len=512 "
        "job.global_batch=128 framework.exposed_share=1"
    )
    assert first_choice(f"{words} cluster.topology=switch") == (2, 16)
    assert first_choice(f"{words} cluster.topology=mesh") == (1, 16)
