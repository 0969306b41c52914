"""What the settings of other stacks do to the time of a step."""

import pytest

from autotune.priors.columns import Recipes, as_float
from autotune.priors.kernels import flash_forward_s
from autotune.priors.layouts import Layouts
from autotune.priors.rates import achieved_rates
from autotune.priors.time.experts import FUSED_NIC_SHARE, exchange_cost
from autotune.schema.recipe import Recipe
from autotune.workload.kernels import ExpertExchange
from support.requests import explained, problem_of, step_s

DENSE = "model=llama3-8b cluster=h100 framework=megatron"
MOE = (
    "model=qwen3-30b-a3b cluster=h100 cluster.devices=16 job.seq_len=4096 job.global_batch=1024 "
    "recipe.ep=16"
)
ORDINARY_MOE = f"{MOE} framework=megatron"
TRAINER = "model=llama3-8b cluster=h100 framework=transformers job.seq_len=512"


def time_s(words):
    return explained(words).account.time_s


def test_a_fused_dispatcher_sends_a_token_to_each_node_once():
    plain, fused = (
        time_s(f"{ORDINARY_MOE} recipe.moe_dispatcher={name}")["ep"]
        for name in ("alltoall", "deepep")
    )
    # Four of a token's eight experts lie on the other node, and DeepEP gets more from the NICs.
    nic_gain = FUSED_NIC_SHARE / problem_of(ORDINARY_MOE).cluster.nic_share
    assert plain / fused == pytest.approx(4 * nic_gain, rel=0.1)


@pytest.mark.parametrize(
    ("ep", "places_reached", "gb_per_s"), [(8, 5.25, 158), (16, 2, 43), (32, 3.6, 57), (64, 4, 50)]
)
def test_a_fused_combine_is_as_fast_as_deepeps_readme_says(ep, places_reached, gb_per_s):
    """Its bandwidths count a copy of a token for each node that it reaches, or in a node rank."""
    problem = problem_of("model=deepseek-v3 cluster=h800 cluster.devices=64 job.seq_len=4096")
    layouts = Layouts(problem, Recipes.of([Recipe(ep=ep, moe_dispatcher="deepep")]))
    token_bytes = 4096 * 7168 * 2
    cost = exchange_cost(layouts, achieved_rates(problem.cluster), ExpertExchange(8 * token_bytes))

    published_s = places_reached * token_bytes / (gb_per_s * 1e9)
    assert as_float(cost.forward["ep"]) / 2 == pytest.approx(published_s, rel=0.15)


def test_ranks_that_split_an_expert_exchange_its_tokens_without_any_ep():
    words = "model=mixtral-8x7b cluster=h100 framework=megatron recipe.expert_tp="
    assert time_s(f"{words}1").get("ep", 0) == 0
    assert 0 < time_s(f"{words}2")["ep"] < time_s(f"{words}4")["ep"]


def test_a_partial_offload_costs_its_share_of_the_hosts_step_and_the_rest_of_the_devices():
    whole, quarter = (
        time_s(f"{DENSE} recipe.offload=optimizer recipe.offload_share={share}")
        for share in (1, 0.25)
    )
    assert quarter["offload"] == pytest.approx(0.25 * whole["offload"])
    assert quarter["optimizer"] == pytest.approx(0.75 * time_s(DENSE)["optimizer"])


def test_the_allgather_dispatcher_costs_most_where_a_token_has_few_experts():
    def ratio(experts_per_token):
        words = (
            "model=mixtral-8x7b cluster=h100 framework=megatron recipe.ep=8 "
            f"model.experts_per_token={experts_per_token} recipe.moe_dispatcher="
        )
        return time_s(f"{words}allgather")["ep"] / time_s(f"{words}alltoall")["ep"]

    assert ratio(2) == pytest.approx(8 / 2, rel=0.25)
    assert ratio(8) == pytest.approx(1, rel=0.1)


def test_overlap_hides_as_much_as_megatron_bridge_reports():
    hidden_s = time_s(ORDINARY_MOE)["ep"] - time_s(f"{ORDINARY_MOE} recipe.moe_overlap=true")["ep"]
    assert hidden_s == pytest.approx(41.25 - 31.31, rel=0.15)


def test_nvidias_recipes_are_faster_by_their_settings_alone():
    tuned = explained(f"{MOE} framework=megatron-bridge").estimate.recipe
    ordinary = explained(ORDINARY_MOE).estimate.recipe
    assert (ordinary.moe_dispatcher, ordinary.moe_overlap) == ("alltoall", False)
    settings = [f"recipe.{name}={value}" for name, value in tuned.changes_from(ordinary).items()]
    assert step_s(f"{ORDINARY_MOE} {' '.join(settings)}") < 0.8 * step_s(ORDINARY_MOE)


def test_cuda_graphs_help_only_a_step_that_waits_for_the_host():
    def gain(seq_len):
        words = f"{DENSE} job.seq_len={seq_len} recipe.tp=4 recipe.cuda_graphs="
        return step_s(f"{words}false") / step_s(f"{words}true")

    assert gain(512) > 1.5
    assert 1 <= gain(32768) < 1.01


def test_without_overlap_all_the_gradients_traffic_is_waited_for():
    words = f"{DENSE} job.seq_len=8192 recipe.dp_overlap="
    assert time_s(f"{words}false")["dp"] > 1.5 * time_s(f"{words}true")["dp"]


def test_gathering_in_fp8_saves_a_sixth_of_the_traffic():
    words = f"{DENSE} recipe.precision=fp8 recipe.dp_overlap=false recipe.fp8_param_gather="
    # Four bytes of gradient are reduced, and two or one of weight are gathered.
    ratio = time_s(f"{words}true")["dp"] / time_s(f"{words}false")["dp"]
    assert ratio == pytest.approx(5 / 6, rel=0.05)


def test_a_named_module_repeats_only_its_own_work():
    def recomputed_s(setting):
        return time_s(f"{DENSE} recipe.{setting}")["recompute"]

    attention = recomputed_s("recompute_modules=core_attn")
    mlp = recomputed_s("recompute_modules=mlp")
    assert attention == pytest.approx(recomputed_s("recompute=attention"))
    assert attention < mlp < recomputed_s("recompute=full")
    assert recomputed_s("recompute_modules=core_attn+mlp") == pytest.approx(attention + mlp)


def test_tf32_speeds_up_only_fp32_on_a_device_that_has_it():
    def gain(words):
        words = f"model=llama3.2-1b framework=transformers {words} job.tf32="
        return time_s(f"{words}false")["matmul"] / time_s(f"{words}true")["matmul"]

    assert gain("cluster=a100-80gb recipe.precision=fp32") == pytest.approx(156 / 19.5, rel=0.05)
    assert gain("cluster=a100-80gb recipe.precision=bf16") == 1
    assert gain("cluster=v100 recipe.precision=fp32") == 1


def test_grouping_by_length_takes_away_the_padding():
    words = f"{TRAINER} job.lengths=128,512 job.global_batch=512 recipe.micro_batch=64"
    unpadded = time_s(f"{TRAINER} job.seq_len=128 job.global_batch=512 recipe.micro_batch=64")
    grouped = time_s(f"{words} job.group_by_length=true")
    assert grouped["matmul"] == pytest.approx(unpadded["matmul"], rel=0.02)
    assert time_s(words)["matmul"] > 3 * grouped["matmul"]


def test_deepspeeds_hooks_hold_up_short_micro_batches_more_than_fsdps():
    words = f"{TRAINER} recipe.zero=3 recipe.sharding_backend="
    assert time_s(f"{words}deepspeed")["launch"] > 2 * time_s(f"{words}fsdp2")["launch"]


def test_a_loop_over_experts_under_zero_3_is_many_times_slower_and_is_marked():
    words = (
        "model=qwen3-30b-a3b cluster=a100-80gb cluster.devices=16 framework=transformers "
        "job.seq_len=8192 job.global_batch=16 recipe.zero=3 recipe.sharding_backend=deepspeed "
        "recipe.recompute=full recipe.expert_kernel="
    )
    assert step_s(f"{words}loop") > 5 * step_s(f"{words}grouped")
    assert "expert_kernel=loop" in explained(f"{words}loop").estimate.uncertainty.unlike


def test_a_head_of_132_is_as_slow_as_was_reported():
    rates = achieved_rates(problem_of(DENSE).cluster)

    def flops_per_s(head_dim):
        sizes = {
            "queries": 2**19,
            "keys": 4096,
            "span": 8192,
            "qk_dim": head_dim,
            "v_dim": head_dim,
        }
        return head_dim / flash_forward_s(rates, **sizes, flops_per_s=rates.bf16_flops_per_s)

    assert flops_per_s(132) / flops_per_s(128) == pytest.approx(219 / 370, rel=0.03)


def test_explain_finds_a_head_of_132():
    words = (
        "model=llama3-70b model.head_dim=132 cluster=h100 cluster.devices=64 framework=megatron "
        "job.seq_len=8192 recipe.tp=8 recipe.pp=4"
    )
    assert any("heads of 132" in str(finding) for finding in explained(words).findings)


def test_eager_fp8_casts_move_82_bytes_where_compiled_ones_move_8():
    words = "model=llama3-8b cluster=h100 job.seq_len=32768 recipe.precision=fp8 recipe.compile="
    ratio = time_s(f"{words}false")["quantisation"] / time_s(f"{words}true")["quantisation"]
    assert ratio == pytest.approx(82 / 8, rel=0.05)


def test_logits_that_are_not_sharded_take_time_to_gather():
    def added_s(tp):
        sharded, gathered = (
            time_s(f"{DENSE} recipe.tp={tp} framework.shards_logits={shards}").get("tp", 0)
            for shards in ("true", "false")
        )
        return gathered - sharded

    assert added_s(tp=1) == 0
    assert added_s(tp=2) > 0
