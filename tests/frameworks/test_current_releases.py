"""The current Megatron-LM, Megatron Bridge and torchtitan take exports at real sizes, unwarned."""

import pytest

from autotune.schema.recipe import LOW_PRECISIONS
from support import large_jobs
from support.exports import drawn, exported, read_back
from support.foreseen_warnings import assert_megatron_warns_as_foretold

pytestmark = pytest.mark.heavy

STATED = "job.learning_rate=1e-4 job.tokens=1T model.dropout=0"
SMALL = f"cluster.devices=16 job.seq_len=1024 job.global_batch=64 {STATED}"
MEGATRON_ARGUMENTS = ("pretrain_gpt.py", "--mock-data", "--tokenizer-type", "NullTokenizer")
PLANNED_JOBS = (
    large_jobs.LONG_CONTEXT,
    large_jobs.DEEPSEEK_ON_A_RACK,
    large_jobs.NVIDIA_H100_LAYOUT,
    large_jobs.QWEN_MOE,
    large_jobs.GPT_OSS,
)
DRAWN_JOBS = (
    "model=llama3-8b cluster=h100",
    "model=gpt2 cluster=h100",
    "model=mistral-7b cluster=h100",
    "model=qwen3-30b-a3b cluster=b200",
    "model=deepseek-v3 model.layers=6 model.mtp_layers=1 cluster=b200",
    "model=nemotron3-nano cluster=b200",
    "model=qwen3.5-35b-a3b cluster=b200",
)
UNLIKE_FIELDS = {
    # One of the two leaves these null, which means what the other has.
    *("cp_comm_type", "hash_moe_vocab_size", "max_seq_length_per_sample"),
    *("tensor_parallel_num_weight_shards", "tensor_parallel_num_sequence_shards"),
    *("expert_tensor_parallel_num_weight_shards", "expert_data_parallel_sharding_strategy"),
    *("expert_num_distributed_optimizer_instances", "expert_outer_dp_sharding_strategy"),
    # These have other defaults, and no recipe bears on them.
    *("inference_sampling_seed", "barrier_with_L1_time", "muon_momentum", "use_custom_fsdp"),
}


def exports_of_both(folder):
    """Return the same runs as exports to Megatron-LM and to Bridge."""
    runs = []
    for number, job in enumerate(PLANNED_JOBS):
        planned = exported(f"{job} {STATED} framework=megatron", folder / f"planned{number}")
        assert not planned.launch.warnings, job
        runs.append((f"{job} {STATED}", planned.estimate.recipe))
    for job in DRAWN_JOBS:
        words = f"{job} {SMALL}"
        runs += [(words, recipe) for recipe in drawn(f"{words} framework=megatron-bridge", 2)]
    return [
        [
            exported(f"{words} framework={target}", folder / target / str(number), recipe)
            for number, (words, recipe) in enumerate(runs)
        ]
        for target in ("megatron", "megatron-bridge")
    ]


def test_megatron_lm_and_bridge_give_megatron_core_the_same_config(tmp_path):
    to_megatron, to_bridge = exports_of_both(tmp_path)
    in_megatron = read_back("megatron", to_megatron, tmp_path, *MEGATRON_ARGUMENTS)
    in_bridge = read_back("megatron-bridge", to_bridge, tmp_path)
    for (problem, recipe, flags), (bridge_problem, _, config) in zip(
        in_megatron, in_bridge, strict=True
    ):
        assert_megatron_warns_as_foretold(problem, recipe, flags)
        assert_megatron_warns_as_foretold(bridge_problem, recipe, config)
        assert not flags["create_attention_mask_in_dataloader"]
        assert not config["dataset"]["create_attention_mask"]
        for name in ("micro_batch_size", "global_batch_size", "train_iters"):
            assert config["train"][name] == flags[name]
        assert config["dist"]["use_torch_fsdp2"] == flags["use_torch_fsdp2"]
        ddp = [] if recipe.sharding_backend else ["ddp"]  # torch's FSDP2 does not read it
        for section in ("model", "optimizer", *ddp):
            found = differences(config[section], flags["sections"][section], recipe)
            assert not found, (problem.model.name, recipe.label, found)


def differences(in_bridge, in_megatron, recipe):
    """Return the two values of each field in which the configs differ, where that has an effect."""
    names = (in_bridge.keys() & in_megatron.keys()) - UNLIKE_FIELDS
    if recipe.zero < 2 or recipe.sharding_backend:
        names.discard("data_parallel_sharding_strategy")
    if not recipe.steps_on_host:
        names.discard("optimizer_offload_fraction")
    if recipe.optimizer == "muon":  # Megatron-LM settles these only as it builds the optimizer.
        names -= {name for name in names if "distributed_optimizer" in name or "layer_wise" in name}
    pairs = {name: (in_bridge[name], in_megatron[name]) for name in names}
    return {
        name: (one, other)
        for name, (one, other) in pairs.items()
        if one != other and (one or other) and " at 0x" not in str(one)
    }


def test_torchtitan_0_4(tmp_path):
    planned = (large_jobs.DEEPSEEK_ON_A_RACK, large_jobs.GPT_OSS)
    results = [
        exported(f"{job} {STATED} framework=torchtitan", tmp_path / f"planned{number}")
        for number, job in enumerate(planned)
    ]
    assert not [warning for result in results for warning in result.launch.warnings]
    models = (
        "llama3.2-1b model.layers=4",
        "qwen3-8b model.layers=4",
        "qwen3-30b-a3b model.layers=4",
        "kimi-k2 model.layers=4",
        "gpt-oss-20b model.layers=4 model.full_attention_layers=2",
        "qwen3.5-27b model.layers=4 model.layer_pattern=D-D-D-*-",
        "qwen3.5-35b-a3b model.layers=4 model.layer_pattern=DEDEDE*E",
    )
    for model in models:
        words = f"model={model} cluster=b200 {SMALL} job.grad_clip=0.5 framework=torchtitan"
        for recipe in drawn(words, 4):
            results.append(exported(words, tmp_path / str(len(results)), recipe))

    current = [result for result in results if "0.4" in result.release]
    for problem, recipe, found in read_back("torchtitan-0.4", current, tmp_path):
        assert not found["warnings"], recipe.label
        assert_job(problem, recipe, found)
        assert_model(problem.model, recipe, found)


def assert_job(problem, recipe, found):
    job, dims, training = problem.job, found["dims"], found["training"]
    degrees = {name: getattr(recipe, name) for name in ("tp", "cp", "pp", "ep")}
    assert {name: dims[name] for name in degrees} == degrees
    assert dims["dp_replicate"] * dims["dp_shard"] == problem.dp(recipe)
    assert training["num_tokens_per_train_step"] == job.global_batch * job.seq_len
    assert training["num_tokens_per_microbatch_per_dp_rank"] == recipe.micro_batch * job.seq_len
    assert training["enable_cpu_offload"] == recipe.steps_on_host
    assert training["disable_cuda_graphs"] != recipe.cuda_graphs
    micro_batches = problem.accumulation_steps(recipe) if recipe.pp > 1 else 1
    assert found["parallelism"]["num_pp_microbatches"] == micro_batches
    assert found["adamw"]["lr"] == 1e-4
    assert (found["adamw"]["moment_dtype"] == "bfloat16") == (
        recipe.optimizer_state_dtype == "bf16"
    )
    assert found["max_norm"] == (job.grad_clip if job.states("grad_clip") else 1)


def assert_model(model, recipe, found):
    recompute = {"none": "NoneType", "selective": "Activation", "full": "FullActivation"}
    assert found["recompute"].startswith(recompute[recipe.recompute])
    assert found["loss"].startswith("Chunked") == recipe.fused_loss
    is_flex = recipe.attention_kernel == "flex" or recipe.cp > 1 or recipe.cuda_graphs
    assert found["is_varlen"] != is_flex
    assert found["compiled"] == recipe.compile
    assert set(found["norm_eps"]) <= {model.norm_eps}
    assert found["rope_theta"] == model.rope_theta
    is_quantised = recipe.precision in LOW_PRECISIONS
    is_built = not is_quantised and recipe.moe_dispatcher == "alltoall"
    assert found["parameters"] == (model.parameters if is_built else None), recipe.label
    if recipe.moe_dispatcher != "alltoall":
        [dispatcher] = found["dispatchers"]
        assert dispatcher.lower() == f"{recipe.moe_dispatcher}tokendispatcher"
    in_16_bits = range(model.layers - recipe.bf16_last_layers, model.layers)
    unquantised = ("lm_head", "router", *(f"layers.{layer}." for layer in in_16_bits))
    for name, kind in found["linears"].items():
        is_wanted = is_quantised and not any(part in name for part in unquantised)
        assert (recipe.precision.upper() in kind) == is_wanted, (recipe.label, name, kind)
    assert any("Async" in kind for kind in found["linears"].values()) == recipe.tp_overlap
