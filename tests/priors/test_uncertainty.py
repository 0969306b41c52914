"""An interval grows with what a step waits for, and with its distance from the published runs."""

import pytest

from support.requests import explained

LLAMA = "model=llama3-8b framework=megatron job.seq_len=8192"


def uncertainty(words):
    return explained(words).estimate.uncertainty


def test_waiting_for_an_unmeasured_network_widens_it_until_that_is_measured():
    on_one_node = uncertainty(f"{LLAMA} cluster=h100")
    words = (
        f"{LLAMA} cluster=h100 cluster.devices=16 job.global_batch=16 cluster.nic_gbps_per_node=100"
    )
    assumed = uncertainty(words)
    measured = uncertainty(f"{words} cluster.nic_busbw_gb_per_s=8")
    assert on_one_node.error < measured.error < 0.8 * assumed.error
    assert assumed.error > 2 * on_one_node.error


def test_waiting_for_the_host_widens_it():
    words = "model=llama3-8b framework=megatron cluster=h100 recipe.tp=4 job.seq_len="
    assert uncertainty(f"{words}256").error > 1.5 * uncertainty(f"{words}8192").error


def test_experts_without_expert_parallelism_are_marked_as_an_extrapolation():
    words = "model=qwen3-30b-a3b cluster=h100 cluster.devices=16 framework=megatron recipe.pp=4"
    assert uncertainty(words).unlike == ("experts on h100 without expert parallelism",)
    assert uncertainty(f"{words} recipe.ep=4").unlike == ()


@pytest.mark.parametrize(
    ("words", "unlike"),
    [
        ("model=mixtral-8x7b cluster=mi300x recipe.ep=8", ("experts on mi300x",)),
        ("model=llama3-8b cluster=mi250x", ("mi250x",)),
        ("model=llama3-8b cluster=h100 recipe.optimizer=galore", ("optimizer=galore",)),
    ],
)
def test_it_is_wider_and_flagged_where_there_are_no_runs_like_it(words, unlike):
    familiar, unfamiliar = uncertainty("model=llama3-8b cluster=h100"), uncertainty(words)
    assert (familiar.unlike, unfamiliar.unlike) == ((), unlike)
    (low, high), (lower, higher) = familiar.interval(1), unfamiliar.interval(1)
    assert lower < low < 1 < high < higher


def test_a_framework_without_gpu_runs_has_a_wider_interval_than_one_with_them():
    words = "model=llama3-8b cluster=h100 recipe.zero=3 recipe.recompute=selective framework="
    assert uncertainty(f"{words}native").error > 1.15 * uncertainty(f"{words}torchtitan").error
