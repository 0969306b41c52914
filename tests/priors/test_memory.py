"""The memory model against published formulas and reports."""

import pytest

from autotune.priors.columns import Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations, StageActivations
from autotune.priors.pipeline import stage_at
from autotune.schema.adapters import adapter_parameters
from autotune.schema.units import GIB
from support.requests import explained, memory_of, problem_of

LLAMA = "model=llama3-8b cluster=h100"
PARAMETERS = 8_030_261_248


def state_bytes(words):
    memory = memory_of(f"{words} job.seq_len=128 recipe.recompute=full")
    return memory["weights"] + memory["gradients"] + memory["optimizer"]


@pytest.mark.parametrize(
    ("words", "bytes_per_parameter"),
    [
        # The ZeRO paper's four stages, then Megatron's guide, then FSDP's fp32 shards.
        ("framework=deepspeed recipe.zero=0", 16),
        ("framework=deepspeed recipe.zero=1", 4 + 12 / 8),
        ("framework=deepspeed recipe.zero=2", 2 + 14 / 8),
        ("framework=deepspeed recipe.zero=3", 16 / 8),
        ("framework=megatron recipe.zero=0", 18),
        ("framework=megatron", 6 + 12 / 8),
        ("framework=torchtitan", 16 / 8),
        ("framework=torchtitan cluster.devices=64 recipe.shard_group=8", 16 / 8),
        ("framework=deepspeed recipe.zero=2 recipe.offload=optimizer", 2),
        ("framework=transformers recipe.master_weights=false", 8),
        ("framework=generic recipe.optimizer=adamw8bit", 10),
    ],
)
def test_weights_gradients_and_optimizer_take_the_published_bytes(words, bytes_per_parameter):
    assert state_bytes(f"{LLAMA} {words}") / PARAMETERS == pytest.approx(
        bytes_per_parameter, rel=0.01
    )


def test_qlora_weights_take_four_bits_but_for_the_tables():
    tables = 2 * 128256 * 4096
    expected = (PARAMETERS - tables) * 4.127 / 8 + 2 * tables
    assert memory_of(f"{LLAMA} job.adapter=qlora")["weights"] == pytest.approx(expected, rel=0.001)


@pytest.mark.parametrize(
    ("recipe", "published_bytes"),
    [
        ("recipe.tp=1", 2_868_903_936),
        ("recipe.tp=8 recipe.sequence_parallel=false", 578_813_952),
        ("recipe.tp=8", 358_612_992),
        ("recipe.tp=8 recipe.recompute=attention", 106_954_752),
        ("recipe.tp=8 recipe.sequence_parallel=false recipe.recompute=full", 50_331_648),
    ],
)
def test_a_gpt_layers_activations_are_those_of_korthikanti_et_al(recipe, published_bytes):
    words = (
        "model=gpt3-175b model.dropout=0.1 cluster=a100-80gb framework=megatron "
        f"framework.activation_factor=1 {recipe}"
    )
    estimate = explained(f"{words} recipe.attention_kernel=math").estimate
    layouts = Layouts(estimate.problem, Recipes.of([estimate.recipe]))
    assert (
        StageActivations(stage_at(layouts, 0), Activations(layouts)).one_micro_batch / 96
        == published_bytes
    )


@pytest.mark.parametrize(
    ("framework", "layers"),
    [
        ("megatron", [7, 8, 8, 7]),
        ("torchtitan", [7, 8, 8, 7]),
        ("native", [8, 8, 8, 6]),
        ("nanotron", [9, 8, 8, 5]),
    ],
)
def test_thirty_layers_on_four_stages_are_all_counted(framework, layers):
    words = f"{LLAMA} framework={framework} recipe.pp=4"
    uneven, fewer = explained(f"{words} model.layers=30"), explained(f"{words} model.layers=28")
    assert [stage.layers for stage in uneven.account.stages] == layers
    weights = [
        sum(stage.memory_bytes["weights"] for stage in split.account.stages)
        for split in (uneven, fewer)
    ]
    parameters = [split.estimate.problem.model.parameters for split in (uneven, fewer)]
    assert weights[0] / weights[1] == pytest.approx(parameters[0] / parameters[1], rel=1e-4)
    assert uneven.estimate.prediction.step_time_s > fewer.estimate.prediction.step_time_s


@pytest.mark.parametrize(
    ("recipe", "in_flight"),
    [
        ("", [4, 3, 2, 1]),
        ("recipe.pp_schedule=gpipe", [32] * 4),
        ("recipe.pp_schedule=zero_bubble", [4] * 4),
        ("recipe.vpp=2 framework=megatron", [4 * (1 + 3 / 8), 4.5, 3.5, 2.5]),
        ("job.global_batch=4", [2, 2, 2, 1]),
    ],
)
def test_each_schedule_holds_its_own_number_of_micro_batches(recipe, in_flight):
    stages = explained(f"{LLAMA} recipe.pp=4 {recipe}").account.stages
    assert [stage.micro_batches_in_flight for stage in stages] == in_flight


@pytest.mark.parametrize("framework", ["native", "transformers", "torchtitan"])
@pytest.mark.parametrize(
    "job",
    [
        "model=llama3-8b cluster=rtx4090 job.adapter=lora",
        "model=llama3-70b cluster=l40s job.adapter=qlora",
    ],
)
def test_frozen_weights_on_one_card_are_held_once(job, framework):
    words = f"{job} framework={framework} cluster.devices=1 job.seq_len=512 recipe.recompute=full"
    # Torchtitan's FSDP2 and the Trainer's autocast compute on a 16-bit copy of the adapters.
    problem = explained(words).estimate.problem
    model, job = problem.model, problem.job
    adapters = sum(adapter_parameters(model.stack, job, layer) for layer in model.stack.layers)
    # Autocast's is gone by backward, so only the 70B model's peak, in its loss, has it.
    has_copy = framework == "torchtitan" or (framework == "transformers" and model.layers == 80)
    assert memory_of(words)["gathered"] == (2 * adapters if has_copy else 0)
    assert explained(words).estimate.prediction.fit_probability > 0.5


def test_experts_are_split_by_ep_and_the_rest_is_not():
    model = problem_of("model=mixtral-8x7b cluster=h100").model
    routed = model.layers * model.experts * 3 * model.hidden * model.expert_ffn_hidden
    weights = memory_of("model=mixtral-8x7b cluster=h100 framework=megatron recipe.ep=8")["weights"]
    assert weights == pytest.approx(2 * (model.parameters - routed + routed / 8), rel=1e-3)


@pytest.mark.parametrize(
    "technique",
    [
        "recipe.fused_loss=true",
        "recipe.recompute=selective",
        "recipe.recompute=full recipe.recompute_share=0.25",
        "recipe.offload=activations",
        "recipe.offload=optimizer",
        "recipe.cp=2",
        "recipe.tp=2",
        "recipe.optimizer=galore",
        "job.adapter=lora",
    ],
)
def test_each_technique_lowers_the_peak(technique):
    default, reduced = (
        explained(f"{LLAMA} recipe.zero=3 {words}").estimate for words in ("", technique)
    )
    assert reduced.prediction.peak_bytes < 0.97 * default.prediction.peak_bytes


def test_llama_8b_on_eight_h100s_is_near_the_published_run():
    # torchao's training benchmarks: FSDP2, compile and per-operator recompute reserve 47.65 GiB on
    # H100s.
    prediction = explained(
        f"{LLAMA} job.seq_len=8192 recipe.zero=3 recipe.recompute=selective recipe.compile=true"
    ).estimate.prediction
    assert prediction.peak_bytes == pytest.approx(47.65 * GIB, rel=0.05)
    assert prediction.fit_probability > 0.99


def test_near_the_limit_it_is_borderline_and_more_widely_so_for_an_unknown_framework():
    def estimate(framework, share):
        words = f"{LLAMA} recipe.zero=3 recipe.micro_batch=2 framework={framework}"
        peak_bytes = explained(f"{words} cluster.memory=1TiB").estimate.prediction.peak_bytes
        return explained(f"{words} cluster.memory={peak_bytes * share:.0f}B").estimate

    assert [estimate("native", share).fit for share in (0.6, 1, 1.25)] == [
        "does not fit",
        "borderline",
        "fits",
    ]
    assert [estimate("generic", share).fit for share in (0.6, 1.25, 2)] == [
        "does not fit",
        "borderline",
        "fits",
    ]


def test_the_hosts_memory_and_disk_are_limits_too():
    words = "model=gpt3-13b cluster=rtx4090 job.global_batch=1 recipe.recompute=full"

    def fit(more):
        return explained(f"{words} {more}").estimate.fit

    assert fit("recipe.offload=parameters cluster.host_memory=512GiB") == "fits"
    assert fit("recipe.offload=parameters cluster.host_memory=64GiB") == "does not fit"
    assert fit("recipe.offload=disk cluster.host_memory=64GiB cluster.disk=1TB") == "fits"
    assert fit("recipe.offload=disk cluster.host_memory=64GiB cluster.disk=100GB") == "does not fit"
