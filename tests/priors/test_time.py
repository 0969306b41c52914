"""The time model against published measurements and reports."""

from dataclasses import replace

import numpy as np
import pytest

from autotune.priors.kernels import alignment, gemm_s
from autotune.priors.network import Group
from autotune.priors.rates import achieved_rates
from support.requests import explained, problem_of, step_s

LLAMA = "model=llama3-8b cluster=h100 job.seq_len=8192"
MIB = 2**20


def rates_of(cluster):
    return achieved_rates(problem_of(f"model=tiny cluster={cluster}").cluster)


def tflops(device, m, n, k):
    rates = rates_of(device)
    seconds = gemm_s(
        rates, m, n, k, flops_per_s=rates.bf16_flops_per_s * alignment(rates, n, k), element_bytes=2
    )
    return 2 * m * n * k / seconds / 1e12


@pytest.mark.parametrize(("vocab", "measured"), [(51200, 257), (51199, 71), (51208, 256)])
def test_an_a100s_logits_matmul_falls_off_the_alignment_cliff(vocab, measured):
    assert tflops("a100-40gb", 8192, vocab, 14336) == pytest.approx(
        measured, rel=0.1
    )  # Anthony et al.


def test_a_nearly_empty_wave_and_a_small_matmul_lower_the_rate():
    assert tflops("a100-40gb", 2304, 1600, 4096) < 0.95 * tflops("a100-40gb", 2304, 1536, 4096)
    assert tflops("h100", 512, 1024, 1024) < 0.4 * tflops("h100", 8192, 8192, 8192)


def bus_gb_per_s(cluster, ranks, size_bytes, stride=1.0):
    seconds = Group(rates_of(cluster), np.float64(ranks), stride).all_reduce_s(size_bytes)
    return size_bytes / seconds * 2 * (ranks - 1) / ranks / 1e9


@pytest.mark.parametrize(
    ("cluster", "ranks", "size_mib", "measured"),
    [
        ("a100-80gb", 8, 256, 215),
        ("h100", 8, 16, 241),
        ("h100", 8, 512, 445),
        ("mi300x", 8, 512, 310),
        ("b200 cluster.devices=32", 32, 512, 327),
        ("b200 cluster.devices=32", 32, 8192, 380),
    ],
)
def test_all_reduce_is_near_published_bus_bandwidths(cluster, ranks, size_mib, measured):
    as_in_a_benchmark = f"{cluster} cluster.nic_share=1"
    assert bus_gb_per_s(as_in_a_benchmark, ranks, size_mib * MIB) == pytest.approx(
        measured, rel=0.16
    )


def test_topology_decides_what_a_group_gets():
    def share(cluster, ranks, **place):
        return bus_gb_per_s(cluster, ranks, 4096 * MIB, **place) / bus_gb_per_s(
            cluster, 8, 4096 * MIB
        )

    assert share("mi300x", 2) == pytest.approx(1 / 7, rel=0.05)  # one link of seven
    assert share("a100-80gb", 2) > 0.7
    assert share("l40s", 2) == pytest.approx(0.63 / 0.35, rel=0.05)  # medians of PCIe servers
    assert share("gb200 cluster.devices=64", 8, stride=8.0) > 0.95  # one rack
    assert share("b200 cluster.devices=64", 8, stride=8.0) < 0.1  # one NIC


def test_fp8_is_slower_on_a_tiny_model_and_well_under_twice_as_fast_on_a_large_one():
    def speedup(words):
        return step_s(words) / step_s(f"{words} recipe.precision=fp8")

    for framework in (
        "native recipe.compile=true",
        "megatron",
        "generic",
        "torchtitan recipe.compile=true",
    ):
        assert speedup(f"model=tiny cluster=h100 framework={framework}") < 1
        large = speedup(
            f"model=llama3-70b cluster=h100 cluster.devices=64 recipe.zero=3 framework={framework}"
        )
        assert 1.05 < large < 1.6


def test_with_unfused_attention_20_heads_beat_32_and_40_are_slower():
    words = "model=gpt3-2.7b cluster=a100-40gb recipe.attention_kernel=math recipe.micro_batch=4"
    twenty, original, forty = (step_s(f"{words} model.heads={heads}") for heads in (20, 32, 40))
    assert original / twenty == pytest.approx(
        1.18, abs=0.1
    )  # Anthony et al., for one layer's forward
    assert original / forty == pytest.approx(0.91, abs=0.05)


def mfu_at(estimate, step_time_s):
    return replace(estimate, prediction=replace(estimate.prediction, step_time_s=step_time_s)).mfu


def test_mfu_is_against_the_dense_peak():
    estimate = explained("model=llama3-8b cluster=h200 recipe.zero=3").estimate
    problem = estimate.problem
    step_time_s = (
        problem.flops_per_token * problem.job.tokens_per_step / problem.cluster.devices / 420e12
    )
    assert f"{mfu_at(estimate, step_time_s):.0%}" == "42%"


def test_recompute_and_slow_links_cost_time():
    none, selective, full = (
        step_s(f"{LLAMA} recipe.zero=3 recipe.recompute={mode}")
        for mode in ("none", "selective", "full")
    )
    assert none < selective < full < 1.4 * none
    assert step_s(f"{LLAMA} recipe.zero=3 cluster.link_gb_per_s=5") > 2 * none
    two_nodes = f"{LLAMA} recipe.zero=3 cluster.devices=16"
    slow = step_s(f"{two_nodes} cluster.nic_gbps_per_node=25")
    assert slow > 2 * step_s(two_nodes)
    for nearer in ("shard_group", "secondary_shard_group"):
        assert step_s(f"{two_nodes} cluster.nic_gbps_per_node=25 recipe.{nearer}=8") < 0.8 * slow


@pytest.mark.parametrize(
    ("recipe", "share"),
    [("", 7 / 16), ("recipe.vpp=2", 7 / 32), ("recipe.pp_schedule=zero_bubble", 7 / 48)],
)
def test_the_bubble_is_the_textbooks_when_stages_are_equal(recipe, share):
    time_s = explained(
        f"{LLAMA} model.vocab=128 recipe.pp=8 job.global_batch=16 {recipe}"
    ).account.time_s
    assert time_s["bubble"] / (sum(time_s.values()) - time_s["bubble"]) == pytest.approx(
        share, rel=0.05
    )


def test_sending_tokens_to_experts_costs_more_across_nodes():
    words = "model=qwen3-30b-a3b cluster=h100 cluster.devices=32 framework=megatron"
    alone, near, far = (explained(f"{words} recipe.ep={ep}").account.time_s for ep in (1, 8, 32))
    assert 0 == alone["ep"] < 3 * near["ep"] < far["ep"]
    assert (
        near["matmul"] < alone["matmul"]
    )  # each expert gets more tokens, so less of a tile is padding


def test_a_sliding_window_shortens_attention():
    full, windowed = (
        explained(f"model=mistral-7b cluster=h100 job.seq_len=32768 {words}").account.time_s[
            "attention"
        ]
        for words in ("model.sliding_window=null", "")
    )
    assert 0.2 < windowed / full < 0.35


def test_sharding_follows_the_links_of_a_frontier_node():
    words = "model=llama3-8b cluster=mi250x cluster.devices=64 recipe.zero=3"
    by_twins, by_twins_as_any_pair = (
        explained(f"{words} recipe.secondary_shard_group=2 {twins}").account.time_s["dp"]
        for twins in ("", "cluster.twin_gb_per_s=100")
    )
    by_node, by_all = (
        explained(f"{words} recipe.secondary_shard_group={size}").account.time_s["dp"]
        for size in (8, "null")
    )
    assert by_twins < by_twins_as_any_pair
    assert by_twins < by_node < by_all


def test_an_imbalance_costs_time_and_memory_only_where_experts_are_on_different_ranks():
    for ep, busiest in {1: 1.0, 8: 1.5}.items():
        words = f"model=mixtral-8x7b cluster=h100 cluster.devices=32 recipe.zero=3 recipe.ep={ep}"
        even, uneven = (
            explained(f"{words} job.expert_imbalance={imbalance}") for imbalance in (1, 1.5)
        )
        # Nine tenths of its matmuls are the experts'.
        assert uneven.account.time_s["matmul"] / even.account.time_s["matmul"] == pytest.approx(
            busiest, rel=0.08
        )
        assert (uneven.estimate.prediction.peak_bytes > even.estimate.prediction.peak_bytes) == (
            ep > 1
        )


def test_token_rounding_saves_the_padding_of_half_a_tile():
    words = "model=qwen3-30b-a3b cluster=h100 recipe.zero=3"  # 256 tokens an expert
    default, rounded = (
        explained(f"{words} recipe.token_rounding={flag}").account.time_s
        for flag in ("false", "true")
    )
    assert 0.8 < rounded["matmul"] / default["matmul"] < 0.97
