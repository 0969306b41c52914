"""Each target's own parser reads random exports. They accept much in silence, so values count."""

from itertools import chain, cycle

import pytest

from autotune.frameworks.megatron.attention import lacks_dropout
from autotune.frameworks.megatron.limits import needs_no_dropout
from autotune.frameworks.transformers.attention import kernel_of
from autotune.schema.offload import offloaded
from autotune.schema.recipe import LOW_PRECISIONS
from support.exports import parsed
from support.foreseen_warnings import (
    assert_megatron_warns_as_foretold,
    assert_torchtitan_0_3_warns_as_foretold,
)

pytestmark = pytest.mark.heavy

H100, B200 = "cluster=h100 cluster.devices=16", "cluster=b200 cluster.devices=32"
JOB = (
    "job.seq_len=1024 job.global_batch=64 "
    "job.learning_rate=1e-4 job.adam_eps=1e-7 job.grad_clip=0.5"
)
EXAMPLE = "pretrain_gpt.py --mock-data --tokenizer-type NullTokenizer --train-iters 20"


def assert_has(found, expected, recipe):
    assert {key: found[key] for key in expected} == expected, recipe.label


def jobs_on(clusters, models):
    """Return a job for each model, on the clusters in turn."""
    return [f"model={model} {cluster} {JOB}" for model, cluster in zip(models, cycle(clusters))]


def test_megatron(tmp_path):
    models = (
        "llama3-8b",
        "gpt2",
        "gpt-oss-20b",
        "qwen2.5-1.5b",
        "mistral-7b",
        "qwen3-30b-a3b",
        "deepseek-v3 model.layers=6",
        "mixtral-8x7b model.dropout=0.2",
    )
    jobs = jobs_on((H100, B200), models)
    results = parsed("megatron", jobs, tmp_path, *EXAMPLE.split(), recipes_per_job=10)
    job = {
        "seq_length": 1024,
        "global_batch_size": 64,
        "lr": 1e-4,
        "adam_beta2": 0.999,  # Megatron's own default
        "adam_eps": 1e-7,
        "clip_grad": 0.5,
    }
    for problem, recipe, found in results:
        assert_megatron_warns_as_foretold(problem, recipe, found)
        assert_has(found, job, recipe)
        assert_has(found, megatron_model(problem.model), recipe)
        assert_has(found, megatron_dropout(problem.model, recipe), recipe)
        assert_has(found, megatron_layout(problem, recipe), recipe)
        assert_has(found, megatron_memory_and_precision(problem.model, recipe), recipe)
        fp8_recipe = {"fp8": recipe.scaling, "mxfp8": "mxfp8"}.get(recipe.precision)
        assert (found["fp8"] and found["fp8_recipe"]) == fp8_recipe
        assert (found["fp4"] and found["fp4_recipe"]) == {"nvfp4": "nvfp4"}.get(recipe.precision)
        backend = found["attention_backend"].removeprefix("AttnBackend.")
        kernel = f"{backend}{found['flash_attention_version'] or ''}"
        names = {"auto": "flash", "fused": "cudnn", "unfused": "math"}
        assert names.get(kernel, kernel) == recipe.attention_kernel
        if found["layout"]:
            chunks = list(chain(*zip(*found["layout"], strict=True)))
            assert chunks == [len(chunk) for chunk in problem.chunks(recipe)]


def test_megatron_hybrids(tmp_path):
    models = (
        "nemotron3-nano",
        "nemotron3-super model.layer_pattern=MEM*EMEMEM*E model.mtp_layers=2",
        "nemotron-h-56b model.layer_pattern=MMMM",
        "qwen3.5-35b-a3b model.mtp_layers=1",
        "qwen3.5-27b",
        "glm-5 model.layers=6 model.index_topk=null model.mtp_layers=1",
    )
    jobs = jobs_on((B200,), models)
    for problem, recipe, found in parsed("megatron", jobs, tmp_path, *EXAMPLE.split()):
        assert_megatron_warns_as_foretold(problem, recipe, found)
        assert_has(found, megatron_hybrid(problem.model), recipe)
        assert_has(found, megatron_layout(problem, recipe), recipe)
        assert_has(found, megatron_memory_and_precision(problem.model, recipe), recipe)
        if problem.model.layer_pattern:
            blocks = found["hybrid_layer_pattern"].partition("/")[0].replace("|", "")
            assert blocks == problem.model.layer_pattern.replace("D", "G")


def megatron_hybrid(model):
    expected = {
        "num_layers": len(model.layer_pattern) if model.layer_pattern else model.layers,
        "mtp_num_layers": model.mtp_layers or None,
        "moe_latent_size": model.moe_latent,
        "moe_shared_expert_gate": model.shared_expert_gate,
        "attention_output_gate": model.attention_gate,
        "activation": {"silu": "silu", "relu2": "squared_relu"}[model.activation],
        "position_embedding_type": "rope" if model.rope_share else "none",
        "rotary_percent": model.rope_share or 1,
    }
    if model.has("M"):
        expected |= {"mamba_num_heads": model.mamba_heads, "mamba_state_dim": model.mamba_state}
    if model.has("D"):
        expected["linear_num_value_heads"] = model.delta_value_heads
    if model.v_head_dim:
        expected["v_head_dim"] = model.v_head_dim
    return expected


def megatron_model(model):
    activations = {"silu": "silu", "gelu_tanh": "gelu", "clamped_swiglu": "quick_gelu"}
    expected = {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "vocab_size": model.vocab,
        "gated_linear_unit": model.gated_mlp,
        "activation": activations[model.activation],
        "layernorm_epsilon": model.norm_eps,
        "add_bias_linear": model.mlp_bias,
        "add_qkv_bias": model.qkv_bias,
        "untie_embeddings_and_output_weights": not model.tied_embeddings,
        "window_size": model.sliding_window and [model.sliding_window - 1, 0],
        "num_moe_experts": model.experts or None,
        "multi_latent_attention": bool(model.kv_lora_rank),
    }
    if model.experts:
        expected["moe_ffn_hidden_size"] = model.expert_ffn_hidden
        expected["moe_router_topk"] = model.experts_per_token
    if model.dense_layers:
        expected["moe_layer_freq"] = [0] * model.dense_layers + [1] * model.expert_layers
    if model.full_attention_layers:
        expected["window_attn_skip_freq"] = [1, 0] * (model.layers // 2)
    return expected


def megatron_dropout(model, recipe):
    replays_masks = needs_no_dropout(
        recipe.recompute, recipe.recompute_modules, recipe.moe_overlap, recipe.cuda_graphs
    )
    has_none = replays_masks or lacks_dropout(model, recipe.attention_kernel)
    dropout = model.dropout or (0 if has_none else 0.1)  # Megatron's own default
    return {"hidden_dropout": dropout, "attention_dropout": dropout}


def megatron_experts(recipe):
    has_backend = recipe.moe_dispatcher in ("deepep", "hybridep")
    return {
        "moe_router_dtype": "fp32",
        "moe_permute_fusion": True,
        "expert_tensor_parallel_size": recipe.expert_tp or max(1, recipe.tp // recipe.ep),
        "moe_grouped_gemm": recipe.expert_kernel == "grouped",
        "moe_token_dispatcher_type": "flex" if has_backend else recipe.moe_dispatcher,
        "moe_flex_dispatcher_backend": recipe.moe_dispatcher if has_backend else "deepep",
        "overlap_moe_expert_parallel_comm": recipe.moe_overlap,
    }


def megatron_layout(problem, recipe):
    model, dp = problem.model, problem.dp(recipe)
    in_torch = recipe.sharding_backend == "fsdp2"
    expected = {
        "micro_batch_size": recipe.micro_batch,
        "data_parallel_size": dp,
        "tensor_model_parallel_size": recipe.tp,
        "context_parallel_size": recipe.cp,
        "cp_comm_type": "a2a" if recipe.cp > 1 and model.sliding_window else "p2p",
        "pipeline_model_parallel_size": recipe.pp,
        "virtual_pipeline_model_parallel_size": recipe.vpp if recipe.vpp > 1 else None,
        "expert_model_parallel_size": recipe.ep,
        "sequence_parallel": recipe.sequence_parallel,
        "tp_comm_overlap": recipe.tp_overlap,
        "use_torch_fsdp2": in_torch,
        "torch_fsdp2_reshard_after_forward": not (in_torch and recipe.zero == 2),
        "use_megatron_fsdp": recipe.zero >= 2 and not in_torch,
        "use_distributed_optimizer": recipe.zero >= 1 and not in_torch,
        "init_model_with_meta_device": recipe.zero >= 2 and recipe.sharded_loading,
        "overlap_grad_reduce": recipe.dp_overlap,
        "overlap_param_gather": recipe.dp_overlap and recipe.zero >= 1 and not in_torch,
    }
    if model.experts:
        expected |= megatron_experts(recipe)
    if recipe.zero >= 2 and not in_torch:
        strategies = {2: "optim_grads", 3: "optim_grads_params"}
        expected["data_parallel_sharding_strategy"] = strategies[recipe.zero]
    if recipe.shard_group:
        expected["num_distributed_optimizer_instances"] = dp * recipe.cp // recipe.shard_group
    return expected


def megatron_memory_and_precision(model, recipe):
    dtype = "bf16" if recipe.precision in LOW_PRECISIONS else recipe.precision
    torch_dtypes = {"fp32": "torch.float32", "bf16": "torch.bfloat16", "fp16": "torch.float16"}
    granularities = {
        "none": None,
        "attention": "selective",
        "mlp": "selective",
        "selective": "selective",
        "full": "full",
    }
    modules = (recipe.recompute_modules or "core_attn").split("+")
    if recipe.recompute == "mlp":
        modules = [module for letter, module in (("-", "mlp"), ("E", "moe")) if model.has(letter)]
    overwrites_logits = recipe.fused_loss and recipe.loss_kernel == "in_place"
    return {
        "optimizer": {"adamw": "adam", "muon": "muon"}[recipe.optimizer],
        "optimizer_cpu_offload": recipe.steps_on_host,
        "cpu_offloading": "activations" in recipe.offload,
        "recompute_granularity": granularities[recipe.recompute],
        "recompute_modules": modules,
        "optimizer_offload_fraction": recipe.offload_share if recipe.steps_on_host else 1,
        "use_precision_aware_optimizer": recipe.precision_aware_optimizer or recipe.steps_on_host,
        "exp_avg_dtype": recipe.optimizer_state_dtype,
        "exp_avg_sq_dtype": recipe.optimizer_state_dtype,
        "cross_entropy_loss_fusion": recipe.fused_loss,
        "cross_entropy_fusion_impl": "te" if overwrites_logits else "native",
        "fp8_param_gather": recipe.fp8_param_gather,
        "cuda_graph_impl": "transformer_engine" if recipe.cuda_graphs else "none",
        "params_dtype": torch_dtypes[dtype],
        "accumulate_allreduce_grads_in_fp32": dtype != "fp32" and recipe.grad_dtype == "fp32",
        "first_last_layers_bf16": recipe.bf16_last_layers > 0,
    }


def test_torchtitan(tmp_path):
    models = (
        "llama3-8b",
        "llama3.2-1b",
        "qwen3-8b",
        "qwen3-30b-a3b model.layers=8",
        "llama2-7b model.norm_eps=1e-4",
        "gpt-oss-20b model.layers=4 model.full_attention_layers=2",
        "deepseek-v3 model.layers=4",
    )
    jobs = [*jobs_on((B200, H100), models), f"model=qwen3-30b-a3b model.layers=8 {B200} {JOB}"]
    for problem, recipe, found in parsed("torchtitan", jobs, tmp_path):
        assert_torchtitan_0_3_warns_as_foretold(problem, recipe, found)
        assert_torchtitan_layout(problem, recipe, found)
        assert_torchtitan_training(problem, recipe, found)
        assert_torchtitan_model(problem.model, recipe, found)
        if recipe.pp > 1:
            assert_torchtitan_pipeline(problem.model, recipe, found)


def assert_torchtitan_layout(problem, recipe, found):
    dims, parallelism, dp = found["dims"], found["parallelism"], problem.dp(recipe)
    assert_has(dims, {"tp": recipe.tp, "cp": recipe.cp, "pp": recipe.pp, "ep": recipe.ep}, recipe)
    assert dims["dp_replicate"] * dims["dp_shard"] == dp
    shard_group = recipe.shard_group or dp * recipe.cp
    assert dims["dp_shard"] * recipe.cp == (shard_group if recipe.zero else 1)
    assert parallelism["enable_sequence_parallel"] == recipe.sequence_parallel
    assert (parallelism["fsdp_reshard_after_forward"] == "default") == (recipe.zero == 3)


def assert_torchtitan_training(problem, recipe, found):
    training = {
        "seq_len": 1024,
        "global_batch_size": 64,
        "max_norm": 0.5,
        "dtype": "float32",
        "local_batch_size": 64 // problem.dp(recipe) if recipe.pp > 1 else recipe.micro_batch,
        "mixed_precision_param": "float32" if recipe.precision == "fp32" else "bfloat16",
        "enable_cpu_offload": recipe.steps_on_host,
        "disable_cuda_graphs": not recipe.cuda_graphs,
    }
    assert_has(found["training"], training, recipe)
    has_bf16_moments = found["optimizer"]["implementation"] == "fused_opt_states_bf16"
    assert has_bf16_moments == (recipe.optimizer_state_dtype == "bf16")
    compiler = {"enable": recipe.compile, "enable_async_tensor_parallel": recipe.tp_overlap}
    assert_has(found["compile"], compiler, recipe)


def assert_torchtitan_model(model, recipe, found):
    recompute = {"none": "NoneType", "selective": "SelectiveAC.Config", "full": "FullAC.Config"}
    is_built = recipe.precision not in LOW_PRECISIONS and recipe.moe_dispatcher == "alltoall"
    expected = {
        "recompute": recompute[recipe.recompute],
        "loss": "ChunkedLossWrapper.Config" if recipe.fused_loss else "CrossEntropyLoss.Config",
        "parameters": model.parameters if is_built else None,
        "norm_eps": [model.norm_eps],
        "rope_theta": model.rope_theta,
        "is_varlen": recipe.attention_kernel not in ("flash", "flex"),
    }
    assert_has(found, expected, recipe)
    if recipe.moe_dispatcher != "alltoall":
        assert [name.lower() for name in found["dispatchers"]] == [
            f"{recipe.moe_dispatcher}tokendispatcher.config"
        ]
    prefix = {"fp8": "Float8", "mxfp8": "MXFP8", "nvfp4": "NVFP4"}.get(recipe.precision, "")
    quantised_layers = tuple(
        f"layers.{layer}." for layer in range(model.layers - recipe.bf16_last_layers)
    )
    for name, kind in found["linears"].items():
        is_quantised = name.startswith(quantised_layers) and "router" not in name
        kind = kind.replace("ScaledBiasRowwise", "")  # gpt-oss's output projection
        expected_kind = f"{prefix}Linear.Config" if is_quantised else "Linear.Config"
        assert kind == expected_kind, (recipe.label, name)


def assert_torchtitan_pipeline(model, recipe, found):
    chunks = found["parallelism"]["module_fqns_per_model_part"]
    assert len(chunks) == recipe.pp * recipe.vpp and all(chunks)
    layers = [f"layers.{layer}" for layer in range(model.layers)]
    assert list(chain(*chunks)) == ["tok_embeddings", *layers, "norm", "lm_head"]
    assert found["parallelism"]["pipeline_parallel_microbatch_size"] == recipe.micro_batch
    assert recipe.pp_schedule.replace("_", "") in found["schedule"].lower()


def test_deepspeed(tmp_path):
    jobs = [
        f"model={model} {H100} {JOB} cluster.disk=2TB cluster.disk_path=/nvme"
        for model in ("llama3-8b", "olmoe-1b-7b")
    ]
    results = parsed("deepspeed", jobs, tmp_path, "train.py", recipes_per_job=15)
    for problem, recipe, found in results:
        parts = offloaded(recipe.offload)
        expected = {
            "train_batch_size": 64,
            "gradient_clipping": 0.5,
            "optimizer_params": {"lr": 1e-4, "eps": 1e-7},
            "train_micro_batch_size_per_gpu": recipe.micro_batch,
            "gradient_accumulation_steps": problem.accumulation_steps(recipe),
            "optimizer_name": recipe.optimizer,
            "bf16": recipe.precision == "bf16",
            "fp16": recipe.precision == "fp16",
            "grad_accum_dtype": recipe.grad_dtype,
            "cpu_checkpointing": "activations" in parts,
        }
        assert_has(found, expected, recipe)
        assert_zero(problem, recipe, found["zero"])


def assert_zero(problem, recipe, zero):
    parts = offloaded(recipe.offload)
    assert (zero["stage"], zero["overlap_comm"]) == (recipe.zero, recipe.dp_overlap)
    assert zero["zero_hpz_partition_size"] == (recipe.secondary_shard_group or 1)
    is_quantised = recipe.collective_dtype == "int8"
    assert zero["zero_quantized_weights"] == zero["zero_quantized_gradients"] == is_quantised
    bucket = problem.framework.deepspeed_reduce_bucket or problem.model.hidden**2
    assert zero["reduce_bucket_size"] == bucket
    destination = ("nvme", "/nvme") if "disk" in parts else ("cpu", None)
    for part, key in {"optimizer": "offload_optimizer", "parameters": "offload_param"}.items():
        if part in parts:
            assert (zero[key]["device"], zero[key]["nvme_path"]) == destination
        else:
            assert zero[key] is None
    if "optimizer" in parts:
        assert zero["offload_optimizer"]["ratio"] == recipe.offload_share


def test_transformers(tmp_path):
    qlora = "job.adapter=qlora job.lora_targets=[q_proj,down_proj]"
    dora = "job.adapter=dora job.lora_rank=8"
    jobs = [
        f"model=llama3-8b {H100} {JOB}",
        f"model=llama3-8b cluster=h100 cluster.devices=4 {JOB} {qlora}",
        f"model=qwen2.5-1.5b cluster=rtx4090 cluster.devices=1 {JOB} {dora}",
        f"model=qwen3-30b-a3b {H100} {JOB} job.group_by_length=true job.tf32=false",
    ]
    results = parsed("transformers", jobs, tmp_path, "train.py", recipes_per_job=10)
    for problem, recipe, found in results:
        if recipe.sharding_backend == "deepspeed":
            assert_zero(problem, recipe, found["zero"])
            assert found["deepspeed"]["data_types"]["grad_accum_dtype"] == recipe.grad_dtype
        else:
            assert_accelerate(problem.cluster, recipe, found)
        assert_training_arguments(problem, recipe, found["training"])
        assert_training_arguments(problem, recipe, found["trl"])
        assert_trl(problem.job, recipe, found)
        assert_adapter(problem.job, recipe, found)


def mixed_precision(recipe):
    return recipe.precision if recipe.master_weights and recipe.precision != "fp32" else "no"


def assert_accelerate(cluster, recipe, found):
    launcher = {"num_processes": cluster.devices, "num_machines": cluster.nodes}
    assert_has(found["launcher"], launcher, recipe)
    environment = found["env"]
    assert environment["ACCELERATE_MIXED_PRECISION"] == mixed_precision(recipe)
    version = "1" if recipe.sharding_backend == "fsdp1" else "2"
    assert environment.get("FSDP_VERSION") == (version if recipe.zero else None)
    if not recipe.zero:
        return
    switches = {
        "FSDP_OFFLOAD_PARAMS": recipe.steps_on_host,
        "FSDP_ACTIVATION_CHECKPOINTING": recipe.recompute == "full",
    }
    if recipe.precision == "fp8":
        switches["FSDP_CPU_RAM_EFFICIENT_LOADING"] = False
    assert_has(environment, {key: str(is_on).lower() for key, is_on in switches.items()}, recipe)
    if version == "1":
        strategy = found["fsdp1_strategy"]
        assert (strategy in ("FULL_SHARD", "HYBRID_SHARD")) == (recipe.zero == 3)
        assert ("HYBRID" in strategy) == (recipe.shard_group not in (None, cluster.devices))
        return
    assert environment["FSDP_RESHARD_AFTER_FORWARD"] == str(recipe.zero == 3).lower()
    shards = environment.get("PARALLELISM_CONFIG_DP_SHARD_SIZE", cluster.devices)
    assert int(shards) == (recipe.shard_group or cluster.devices)


def assert_training_arguments(problem, recipe, arguments):
    has_fsdp = recipe.zero > 0 and recipe.sharding_backend != "deepspeed"
    has_ligers_loss = recipe.fused_loss or recipe.loss_kernel == "in_place"
    expected = {
        "learning_rate": 1e-4,
        "adam_beta2": 0.999,  # the Trainer's own default
        "adam_epsilon": 1e-7,
        "max_grad_norm": 0.5,
        "per_device_train_batch_size": recipe.micro_batch,
        "gradient_accumulation_steps": problem.accumulation_steps(recipe),
        "bf16": mixed_precision(recipe) == "bf16",
        "fp16": mixed_precision(recipe) == "fp16",
        "activation_checkpointing": recipe.recompute == "full" and not has_fsdp,
        "torch_compile": recipe.compile,
        "use_liger_kernel": recipe.fused_norm or has_ligers_loss,
        "tf32": problem.job.tf32,
        "train_sampling_strategy": "group_by_length" if problem.job.group_by_length else "random",
    }
    assert_has(arguments, expected, recipe)
    for word in ("galore", "8bit"):
        assert (word in arguments["optim"]) == (word in recipe.optimizer)
    accumulation = arguments["accelerator_config"]["gradient_accumulation_kwargs"]
    assert accumulation == (
        {"sync_each_batch": True} if has_fsdp and recipe.sync_each_batch else None
    )


def assert_trl(job, recipe, found):
    expected = {
        "max_length": 1024,
        "use_peft": job.adapter != "none",
        "load_in_4bit": job.adapter == "qlora",
        "use_dora": job.adapter == "dora",
        **found["model"],
    }
    kernel = "flash" if recipe.attention_kernel == "cudnn" else recipe.attention_kernel  # in SDPA
    assert kernel_of(expected["attn_implementation"]) == kernel
    loop = {"experts_implementation": expected.pop("experts_implementation", None)}
    assert (loop["experts_implementation"] == "eager") == (recipe.expert_kernel == "loop")
    expected["model_init_kwargs"] = loop if recipe.expert_kernel == "loop" else None
    assert_has(found["trl"], expected, recipe)
    liger = found["trl"]["liger_kernel_config"] or {}
    # TRL fuses the loss itself, and refuses Liger's.
    assert {name for name in liger if liger[name]} == ({"rms_norm"} if recipe.fused_norm else set())


def assert_adapter(job, recipe, found):
    if job.adapter != "none":
        peft = {
            "r": job.lora_rank,
            "lora_alpha": 8,  # peft's own default
            "target_modules": ["down_proj", "q_proj"] if job.lora_targets else "all-linear",
            "use_dora": job.adapter == "dora",
        }
        assert_has(found["peft"], peft, recipe)
    if job.adapter == "qlora":
        nf4 = {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": "nf4",
            "bnb_4bit_use_double_quant": True,
            "bnb_4bit_compute_dtype": found["model"]["dtype"],
        }
        assert_has(found["nf4"], nf4, recipe)
