"""Each task's passes, against hand arithmetic on the models' published sizes."""

import csv
import json
from dataclasses import replace

import pytest

from autotune.frameworks.native.limits import untrainable
from autotune.frameworks.targets import target_named
from autotune.priors.columns import Recipes
from autotune.priors.generation import GenerationSizes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.gradient_buffers import GradientBuffers
from autotune.priors.memory.reference import ReferenceModel
from autotune.priors.memory.state import State
from autotune.priors.pipeline import stage_at
from autotune.schema.errors import BadInput
from autotune.schema.tasks import default_task
from autotune.schema.units import GIB
from autotune.workload.blocks.mamba import Mamba
from autotune.workload.shard import Shard
from support.commands import in_process
from support.requests import explained, memory_of, problem_of, step_s
from support.tables import as_csv

HARDWARE = "cluster=h100 framework=transformers"
LLAMA = f"model=llama3-8b {HARDWARE} job.seq_len=1024 job.global_batch=64"
PARAMETERS, HEAD = 8_030_261_248, 128_256 * 4096
DPO = f"{LLAMA} job.task=dpo"
GRPO = f"{LLAMA} job.task=grpo job.prompt_len=256"
PURE_BF16 = "recipe.master_weights=false recipe.grad_dtype=bf16"


def stage_of(words):
    estimate = explained(words).estimate
    return stage_at(Layouts(estimate.problem, Recipes.of([estimate.recipe])), 0)


def time_of(words):
    return explained(words).account.time_s


@pytest.mark.parametrize(
    ("kind", "architecture", "task"),
    [
        ("decoder", None, "lm"),
        ("encoder_decoder", "T5ForConditionalGeneration", "lm"),
        ("encoder", "BertForMaskedLM", "mlm"),
        ("decoder", "LlamaForSequenceClassification", "classify"),
        ("vision", "ViTForImageClassification", "classify"),
        ("diffusion", "DiTTransformer2DModel", "denoise"),
    ],
)
def test_the_default_task_follows_the_model(kind, architecture, task):
    assert default_task(kind, architecture) == task


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("job.task=mlm", "needs a model of kind encoder.* It can do lm, dpo, reward, grpo"),
        ("job.task=denoise", "needs a model of kind diffusion"),
        ("job.task=grpo job.prompt_len=1024", "job.prompt_len=1024 must be from 0 to 1023"),
        ("job.task=grpo job.vllm_share=1", "job.vllm_share=1.0 must be at least 0 and below 1"),
        ("job.task=grpo job.kl_beta=-1", "job.kl_beta=-1.0 must be 0 or more"),
        ("job.task=dpo job.lengths=[100,200] job.packing=true", "Set job.packing=false"),
        ("job.task=reward job.adapter=lora job.lora_targets=lm_head", "is trained in full"),
    ],
)
def test_a_task_that_cannot_be_done_is_refused(words, message):
    with pytest.raises(BadInput, match=message):
        problem_of(f"{LLAMA} {words}")


@pytest.mark.parametrize("task", ["dpo", "reward", "grpo", "classify"])
def test_what_cannot_run_a_task_names_it(task):
    problem = problem_of(f"{LLAMA} job.task={task}")
    assert untrainable(problem) == [f"job.task={task}"]
    for name in ("megatron", "torchtitan", "deepspeed"):
        assert f"job.task={task}" in target_named(name).inexpressible(problem)


def test_a_pair_is_two_sequences_in_every_figure():
    pairs = explained(f"{DPO} job.precompute_reference=true job.tokens=1B").estimate
    rows = explained(f"{LLAMA} job.global_batch=128 recipe.micro_batch=2 job.tokens=1B").estimate
    assert pairs.problem.job.tokens_per_step == 128 * 1024
    assert pairs.problem.accumulation_steps(pairs.recipe) == 8
    assert (pairs.prediction, pairs.mfu, pairs.days) == (rows.prediction, rows.mfu, rows.days)


def test_the_reference_pass_is_one_more_forward_pass():
    policy_flops = problem_of(LLAMA).flops_per_token
    assert problem_of(DPO).flops_per_token == policy_flops * 4 // 3
    seconds = time_of(f"{DPO} recipe.micro_batch=4")
    policy_s = seconds["matmul"] + seconds["attention"] + seconds["memory_bound"]
    assert seconds["reference"] == pytest.approx(policy_s / 3, rel=0.2)
    assert time_of(f"{DPO} job.precompute_reference=true")["reference"] == 0
    assert time_of(f"{DPO} job.adapter=lora")["reference"] > 0


@pytest.mark.parametrize(
    ("words", "bytes_per_parameter"),
    [
        (DPO, 4),
        (f"{DPO} {PURE_BF16}", 2),
        (f"{DPO} recipe.zero=3", 4 / 8),
        (f"{DPO} recipe.zero=2", 4 / 8 + 2),  # FSDP leaves it gathered
        (f"{DPO} recipe.zero=2 framework.rl_sharding=deepspeed", 2),
        (f"{DPO} recipe.zero=3 framework.rl_sharding=deepspeed", 2 / 8),
        (f"{GRPO} job.kl_beta=0.04", 4),
    ],
)
def test_the_reference_model_is_sharded_as_trl_shards_it(words, bytes_per_parameter):
    weights_bytes = ReferenceModel(stage_of(words)).weights
    assert weights_bytes == pytest.approx(bytes_per_parameter * PARAMETERS, rel=1e-5)
    assert memory_of(words)["reference"] >= weights_bytes


@pytest.mark.parametrize(
    "words", [f"{DPO} job.adapter=lora", f"{DPO} job.precompute_reference=true", GRPO]
)
def test_some_jobs_keep_no_reference_model(words):
    assert memory_of(words)["reference"] == 0


def test_only_fsdp2_gathers_the_whole_reference_model():
    words = f"{DPO} recipe.zero=3"
    assert ReferenceModel(stage_of(words)).gathered > 2 * PARAMETERS
    by_layer = ReferenceModel(stage_of(f"{words} framework.rl_sharding=fsdp1")).gathered
    assert 0 < by_layer < 2 * PARAMETERS / 4


def test_a_score_head_takes_the_place_of_the_logits():
    reward = f"{LLAMA} job.task=reward recipe.recompute=full"
    assert explained(reward).to_json()["parameters"] == PARAMETERS - HEAD + 4096
    assert memory_of(reward)["weights"] == pytest.approx(4 * (PARAMETERS - HEAD), rel=1e-5)
    assert memory_of(reward)["logits"] < 1e5
    stage = stage_of(f"{LLAMA} job.task=classify job.labels=5")
    buffers = GradientBuffers(stage, State(stage), is_last=True)
    assert (buffers.embedding.new, buffers.head.new) == (2 * HEAD, 2 * 5 * 4096)


def test_a_tied_embedding_stays_when_its_head_goes():
    problem = problem_of(f"model=llama3.2-1b {HARDWARE} job.task=classify")
    assert problem.workload.stack.parameters == problem.model.parameters + 2 * 2048


def test_grpo_makes_logits_only_for_completions():
    words = f"{GRPO} recipe.recompute=full recipe.micro_batch=8 recipe.zero=3"
    all_tokens = memory_of(f"{words} job.prompt_len=0")["logits"]
    assert memory_of(words)["logits"] == pytest.approx(0.75 * all_tokens) != 0


@pytest.mark.parametrize(
    ("model", "elements"),
    [
        ("llama3-8b", 32 * 2 * 8 * 128 * 1024),
        ("gpt-oss-20b", 12 * 2 * 8 * 64 * (1024 + 128)),  # half its layers have a window
        ("deepseek-v3", 61 * (512 + 64) * 1024),
    ],
)
@pytest.mark.parametrize("micro_batch", [1, 8])
def test_the_cache_holds_a_ranks_whole_step(model, elements, micro_batch):
    layouts = stage_of(f"{GRPO} model={model} {PURE_BF16} recipe.micro_batch={micro_batch}").layouts
    sizes = GenerationSizes(layouts, layouts.problem.workload.generation)
    assert sizes.whole_cache_bytes(1024) == 8 * elements * 2


def test_a_recurrent_mixer_has_a_constant_state():
    block = Mamba(hidden=64, heads=8, head_dim=16, state=32, groups=1, conv_kernel=4)
    shard = Shard(tokens=1, seq_len=1)
    expected = 8 * 16 * 32 + (8 * 16 + 2 * 32) * 4
    assert block.cached_elements(shard, 10) == block.cached_elements(shard, 10_000) == expected


def test_generation_can_hold_the_peak_whatever_the_micro_batch():
    words = f"{GRPO} job.adapter=lora job.global_batch=2048 recipe.recompute=full"
    memory = memory_of(words)
    assert memory["kv_cache"] > 256 * 32 * 2 * 8 * 128 * 1024 * 2
    # The allocator keeps a little of what training freed.
    with_its_reserve = memory | {"reserve": pytest.approx(memory["reserve"], rel=0.05)}
    assert memory_of(f"{words} recipe.micro_batch=2") == with_its_reserve


def test_deepspeed_gathers_all_weights_to_generate_and_fsdp_each_layer_for_each_token():
    words = f"{GRPO} job.global_batch=2048 recipe.zero=3 recipe.recompute=full"
    deepspeed = f"{words} framework.rl_sharding=deepspeed"
    assert memory_of(deepspeed)["gathered"] == pytest.approx(2 * PARAMETERS, rel=1e-5)
    assert memory_of(words)["gathered"] < PARAMETERS / 2
    assert time_of(words)["generation"] > time_of(deepspeed)["generation"]


def test_each_token_takes_at_least_one_read_of_the_weights():
    least_s = 768 * 2 * (PARAMETERS - HEAD) / 3.35e12
    in_vllm = time_of(f"{GRPO} job.vllm_share=0.3")["generation"]
    assert least_s < in_vllm < 2 * least_s < time_of(GRPO)["generation"]
    assert step_s(GRPO) == pytest.approx(sum(time_of(GRPO).values()))


def test_vllm_takes_its_share_and_slows_down_when_its_cache_is_full():
    words = f"{GRPO} job.adapter=lora job.global_batch=1024"
    capacity_bytes = problem_of(words).cluster.memory_bytes
    assert memory_of(f"{words} job.vllm_share=0.3")["vllm"] == pytest.approx(0.3 * capacity_bytes)
    assert memory_of(f"{words} job.vllm_share=0")["vllm"] == 0
    assert step_s(f"{words} job.vllm_share=0.22") > 1.2 * step_s(f"{words} job.vllm_share=0.6")


def test_a_share_that_cannot_hold_the_weights_is_noted():
    shown = in_process("explain", *GRPO.split(), "job.vllm_share=0.1")
    assert "Raise job.vllm_share or job.vllm_tp" in " ".join(shown.stderr.split())
    assert memory_of(f"{GRPO} job.vllm_share=0.1")["vllm"] > 2 * PARAMETERS
    assert memory_of(f"{GRPO} job.vllm_share=0.1 job.vllm_tp=2")["vllm"] < 8 * GIB


def test_denoising_has_no_softmax():
    estimate = explained(LLAMA).estimate
    denoising = replace(estimate.problem, job=replace(estimate.problem.job, task="denoise"))
    fused, unfused = (
        Layouts(denoising, Recipes.of([replace(estimate.recipe, fused_loss=is_on)])).loss
        for is_on in (True, False)
    )
    assert (
        fused.bytes_per_logit
        == unfused.bytes_per_logit
        < stage_of(LLAMA).layouts.loss.bytes_per_logit
    )


def test_plan_states_the_job_of_each_entry():
    words = [*DPO.split(), "job.adapter=lora"]
    assert "DPO, lora of rank 16, 64 pairs a step of 2 x 1024" in in_process("plan", *words).stdout
    job = {"seq_len": 1024, "global_batch": 64, "adapter": "lora", "task": "dpo"}
    ranked = json.loads(in_process("plan", "--json", *words).stdout)["ranked"]
    assert [entry["job"] for entry in ranked] == [job] * len(ranked) != []


def test_a_reported_dpo_run_that_ran_out_of_memory_does_not_fit(tmp_path):
    # This is Qwen2.5-0.5B in huggingface/trl#3168, with TRL's defaults of the time.
    sizes = {"layers": 24, "hidden": 896, "heads": 14, "kv_heads": 2, "ffn_hidden": 4864}
    row = sizes | {"vocab": 151936, "tied_embeddings": True, "framework": "hf-trainer"}
    row |= {"seq_len": 1024, "global_batch": 8, "micro_batch": 8, "precision": "fp32"}
    row |= {"device": "a100-80gb", "devices": 1, "recompute": "none", "fused_loss": False}
    (tmp_path / "runs.csv").write_text(as_csv(row | {"task": "dpo"}, row | {"task": "lm"}))
    lines = in_process("predict", str(tmp_path / "runs.csv")).stdout.splitlines()
    dpo, plain = (float(row["fit_probability"]) for row in csv.DictReader(lines))
    assert dpo < 0.5 < 0.9 < plain
