"""Each target's own parser reads exports of recipes drawn at random. They accept much in silence, so values count."""

import pytest

from autotune.schema.recipe import LOW_PRECISIONS, offloaded
from support.exports import parsed

pytestmark = pytest.mark.heavy

H100, B200 = "cluster=h100 cluster.devices=16", "cluster=b200 cluster.devices=32"
JOB = "job.seq_len=1024 job.global_batch=64 job.learning_rate=1e-4 job.adam_eps=1e-7 job.grad_clip=0.5"
EXAMPLE = "pretrain_gpt.py --mock-data --tokenizer-type NullTokenizer --train-iters 20"


def assert_has(found, expected, recipe):
    assert {key: found[key] for key in expected} == expected, recipe.label


def test_megatron(tmp_path):
    models = (
        "llama3-8b",
        "gpt2",
        "gpt-oss-20b",
        "qwen2.5-1.5b",
        "mistral-7b",
        "qwen3-30b-a3b",
        "deepseek-v3 model.layers=6",
    )
    jobs = [f"model={model} {(H100, B200)[index % 2]} {JOB}" for index, model in enumerate(models)]
    for problem, recipe, found in parsed("megatron", jobs, tmp_path, *EXAMPLE.split(), each=10):
        model, wide = (
            problem.model,
            "bf16" if recipe.precision in LOW_PRECISIONS else recipe.precision,
        )
        expected = {
            "num_layers": model.layers,
            "hidden_size": model.hidden,
            "num_attention_heads": model.heads,
            "num_query_groups": model.kv_heads,
            "vocab_size": model.vocab,
            "gated_linear_unit": model.gated_mlp,
            "activation": {"silu": "silu", "gelu_tanh": "gelu", "clamped_swiglu": "quick_gelu"}[
                model.activation
            ],
            "layernorm_epsilon": model.norm_eps,
            "add_bias_linear": model.mlp_bias,
            "add_qkv_bias": model.qkv_bias,
            "untie_embeddings_and_output_weights": not model.tied_embeddings,
            "window_size": model.sliding_window and [model.sliding_window - 1, 0],
            "num_moe_experts": model.experts or None,
            "multi_latent_attention": bool(model.kv_lora_rank),
            "hidden_dropout": 0,
            "adam_beta2": 0.95,
            "cp_comm_type": "a2a" if recipe.cp > 1 and model.sliding_window else "p2p",
            "seq_length": 1024,
            "global_batch_size": 64,
            "lr": 1e-4,
            "adam_eps": 1e-7,
            "clip_grad": 0.5,
            "micro_batch_size": recipe.micro_batch,
            "data_parallel_size": problem.dp(recipe),
            "tensor_model_parallel_size": recipe.tp,
            "context_parallel_size": recipe.cp,
            "pipeline_model_parallel_size": recipe.pp,
            "virtual_pipeline_model_parallel_size": recipe.vpp if recipe.vpp > 1 else None,
            "expert_model_parallel_size": recipe.ep,
            "sequence_parallel": recipe.sequence_parallel,
            "tp_comm_overlap": recipe.tp_overlap,
            "use_megatron_fsdp": recipe.zero >= 2,
            "use_distributed_optimizer": recipe.zero >= 1,
            "optimizer": {"adamw": "adam", "muon": "muon"}[recipe.optimizer],
            "optimizer_cpu_offload": recipe.steps_on_host,
            "cpu_offloading": "activations" in recipe.offload,
            "recompute_granularity": {"none": None, "attention": "selective", "full": "full"}[
                recipe.recompute
            ],
            "cross_entropy_loss_fusion": recipe.fused_loss,
            "params_dtype": {
                "fp32": "torch.float32",
                "bf16": "torch.bfloat16",
                "fp16": "torch.float16",
            }[wide],
            "accumulate_allreduce_grads_in_fp32": wide != "fp32" and recipe.grad_dtype == "fp32",
            "first_last_layers_bf16": recipe.bf16_last_layers > 0,
        }
        if model.experts:
            expected |= {
                "moe_ffn_hidden_size": model.expert_ffn_hidden,
                "moe_router_topk": model.experts_per_token,
            }
            expected["expert_tensor_parallel_size"] = max(1, recipe.tp // recipe.ep)
        if model.dense_layers:
            expected["moe_layer_freq"] = [0] * model.dense_layers + [1] * model.expert_layers
        if model.full_attention_layers:
            expected["window_attn_skip_freq"] = [1, 0] * (model.layers // 2)
        if recipe.zero >= 2:
            expected["data_parallel_sharding_strategy"] = "optim_grads" + "_params" * (
                recipe.zero == 3
            )
        if recipe.shard_group:
            expected["num_distributed_optimizer_instances"] = (
                problem.dp(recipe) * recipe.cp // recipe.shard_group
            )
        assert_has(found, expected, recipe)
        assert (found["fp8"] and found["fp8_recipe"]) == {
            "fp8": recipe.scaling,
            "mxfp8": "mxfp8",
        }.get(recipe.precision)
        assert (found["fp4"] and found["fp4_recipe"]) == {"nvfp4": "nvfp4"}.get(recipe.precision)
        assert ("unfused" in found["attention_backend"]) == (recipe.attention_kernel == "math")
        if found["layout"]:
            assert sum(map(sum, found["layout"])) == model.layers


def test_torchtitan(tmp_path):
    models = (
        "llama3-8b",
        "llama3.2-1b",
        "qwen3-8b",
        "qwen3-30b-a3b model.layers=8",
        "llama2-7b model.norm_eps=1e-4",
    )
    jobs = [f"model={model} {(B200, H100)[index % 2]} {JOB}" for index, model in enumerate(models)]
    jobs.append(f"model=qwen3-30b-a3b model.layers=8 {B200} {JOB}")
    for problem, recipe, found in parsed("torchtitan", jobs, tmp_path):
        model, dims, dp = problem.model, found["dims"], problem.dp(recipe)
        assert_has(
            dims, {field: getattr(recipe, field) for field in ("tp", "cp", "pp", "ep")}, recipe
        )
        assert dims["dp_replicate"] * dims["dp_shard"] == dp
        assert dims["dp_shard"] * recipe.cp == (
            (recipe.shard_group or dp * recipe.cp) if recipe.zero else 1
        )
        training = {"seq_len": 1024, "global_batch_size": 64, "max_norm": 0.5, "dtype": "float32"}
        training["local_batch_size"] = 64 // dp if recipe.pp > 1 else recipe.micro_batch
        training["mixed_precision_param"] = "float32" if recipe.precision == "fp32" else "bfloat16"
        assert_has(
            found["training"], training | {"enable_cpu_offload": recipe.steps_on_host}, recipe
        )
        assert_has(
            found["compile"],
            {"enable": recipe.compile, "enable_async_tensor_parallel": recipe.tp_overlap},
            recipe,
        )
        expected = {
            "recompute": {
                "none": "NoneType",
                "selective": "SelectiveAC.Config",
                "full": "FullAC.Config",
            }[recipe.recompute],
            "loss": "ChunkedLossWrapper.Config" if recipe.fused_loss else "CrossEntropyLoss.Config",
            "parameters": None if recipe.precision in LOW_PRECISIONS else model.parameters,
            "norm_eps": [model.norm_eps],
            "rope_theta": model.rope_theta,
        }
        assert_has(found, expected, recipe)
        parallelism = found["parallelism"]
        assert parallelism["enable_sequence_parallel"] == recipe.sequence_parallel
        assert (parallelism["fsdp_reshard_after_forward"] == "default") == (recipe.zero == 3)
        if recipe.pp > 1:
            chunks = parallelism["module_fqns_per_model_part"]
            assert len(chunks) == recipe.pp * recipe.vpp and all(chunks)
            layers = [f"layers.{layer}" for layer in range(model.layers)]
            assert [name for chunk in chunks for name in chunk] == [
                "tok_embeddings",
                *layers,
                "norm",
                "lm_head",
            ]
            assert parallelism["pipeline_parallel_microbatch_size"] == recipe.micro_batch
            assert recipe.pp_schedule.replace("_", "") in found["schedule"].lower()
        low = {"fp8": "Float8", "mxfp8": "MXFP8", "nvfp4": "NVFP4"}.get(recipe.precision, "")
        for name, kind in found["linears"].items():
            in_layer = (
                name.startswith("layers.")
                and int(name.split(".")[1]) < model.layers - recipe.bf16_last_layers
            )
            assert kind == f"{low * (in_layer and 'router' not in name)}Linear.Config", (
                recipe.label,
                name,
            )


def test_deepspeed(tmp_path):
    jobs = [
        f"model={model} {H100} {JOB} cluster.disk=2TB cluster.disk_path=/nvme"
        for model in ("llama3-8b", "olmoe-1b-7b")
    ]
    for problem, recipe, found in parsed("deepspeed", jobs, tmp_path, "train.py", each=15):
        parts = offloaded(recipe.offload)
        expected = {
            "train_batch_size": 64,
            "gradient_clipping": 0.5,
            "optimizer_params": {"lr": 1e-4, "betas": [0.9, 0.95], "eps": 1e-7},
            "train_micro_batch_size_per_gpu": recipe.micro_batch,
            "gradient_accumulation_steps": problem.accumulation_steps(recipe),
            "optimizer_name": recipe.optimizer,
            "bf16": recipe.precision == "bf16",
            "fp16": recipe.precision == "fp16",
            "grad_accum_dtype": recipe.grad_dtype,
            "cpu_checkpointing": "activations" in parts,
        }
        assert_has(found, expected, recipe)
        zero = found["zero"]
        assert (zero["stage"], zero["zero_hpz_partition_size"]) == (
            recipe.zero,
            recipe.secondary_shard_group or 1,
        )
        for part, key in {"optimizer": "offload_optimizer", "parameters": "offload_param"}.items():
            home = ("nvme", "/nvme") if "disk" in parts else ("cpu", None)
            assert (zero[key] and (zero[key]["device"], zero[key]["nvme_path"])) == (
                home if part in parts else None
            )


def test_transformers(tmp_path):
    jobs = [
        f"model=llama3-8b {H100} {JOB}",
        f"model=llama3-8b cluster=h100 cluster.devices=4 {JOB} job.adapter=qlora job.lora_targets=[q_proj,down_proj]",
        f"model=qwen2.5-1.5b cluster=rtx4090 cluster.devices=1 {JOB} job.adapter=dora job.lora_rank=8",
    ]
    for problem, recipe, found in parsed("transformers", jobs, tmp_path, "train.py", each=10):
        job, cluster, environment = problem.job, problem.cluster, found["env"]
        assert_has(
            found["launcher"],
            {"num_processes": cluster.devices, "num_machines": cluster.nodes},
            recipe,
        )
        mixed = recipe.precision if recipe.master_weights and recipe.precision != "fp32" else "no"
        assert environment["ACCELERATE_MIXED_PRECISION"] == mixed
        assert environment.get("FSDP_VERSION") == ("2" if recipe.zero else None)
        if recipe.zero:
            switches = {
                "RESHARD_AFTER_FORWARD": recipe.zero == 3,
                "OFFLOAD_PARAMS": recipe.steps_on_host,
            }
            switches["ACTIVATION_CHECKPOINTING"] = recipe.recompute == "full"
            assert_has(
                environment,
                {f"FSDP_{key}": str(value).lower() for key, value in switches.items()},
                recipe,
            )
            assert (
                recipe.precision != "fp8"
                or environment["FSDP_CPU_RAM_EFFICIENT_LOADING"] == "false"
            )
            shards = environment.get("PARALLELISM_CONFIG_DP_SHARD_SIZE", cluster.devices)
            assert int(shards) == (recipe.shard_group or cluster.devices)
        expected = {
            "learning_rate": 1e-4,
            "adam_beta2": 0.95,
            "adam_epsilon": 1e-7,
            "max_grad_norm": 0.5,
            "per_device_train_batch_size": recipe.micro_batch,
            "gradient_accumulation_steps": problem.accumulation_steps(recipe),
            "bf16": mixed == "bf16",
            "fp16": mixed == "fp16",
            "activation_checkpointing": recipe.recompute == "full" and not recipe.zero,
            "torch_compile": recipe.compile,
            "use_liger_kernel": recipe.fused_norm or recipe.fused_loss,
        }
        for arguments in (found["training"], found["trl"]):
            assert_has(arguments, expected, recipe)
            assert ("galore" in arguments["optim"], "8bit" in arguments["optim"]) == (
                "galore" in recipe.optimizer,
                "8bit" in recipe.optimizer,
            )
            assert arguments["accelerator_config"]["gradient_accumulation_kwargs"] == (
                {"sync_each_batch": True} if recipe.zero else None
            )
        trl = {
            "max_length": 1024,
            "use_peft": job.adapter != "none",
            "load_in_4bit": job.adapter == "qlora",
        }
        assert_has(
            found["trl"], trl | {"use_dora": job.adapter == "dora", **found["model"]}, recipe
        )
        liger = found["trl"]["liger_kernel_config"] or {}
        assert {name for name in liger if liger[name]} == {
            *["rms_norm"] * recipe.fused_norm,
            *["fused_linear_cross_entropy"] * recipe.fused_loss,
        }
        if job.adapter != "none":
            targets = ["down_proj", "q_proj"] if job.lora_targets else "all-linear"
            peft = {"r": job.lora_rank, "lora_alpha": 2 * job.lora_rank, "target_modules": targets}
            assert_has(found["peft"], peft | {"use_dora": job.adapter == "dora"}, recipe)
        if job.adapter == "qlora":
            nf4 = {
                "load_in_4bit": True,
                "bnb_4bit_quant_type": "nf4",
                "bnb_4bit_use_double_quant": True,
            }
            assert_has(
                found["nf4"], nf4 | {"bnb_4bit_compute_dtype": found["model"]["dtype"]}, recipe
            )
