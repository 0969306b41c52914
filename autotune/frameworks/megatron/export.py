"""Megatron-LM's flags, for pretrain_gpt.py."""

from autotune.frameworks.expressible import check_expressible
from autotune.frameworks.launch import SCRIPT, YOURS, Launch, batches, flags, steps_of, torchrun
from autotune.frameworks.limits import needs_whole_sequences
from autotune.schema.formats import computing_format
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, offloaded
from autotune.schema.run import Run
from autotune.schema.strategies import ADAM_BETAS, recomputed_layers

Flags = dict[str, object]

SHARDING = {2: "optim_grads", 3: "optim_grads_params"}
FORMATS: dict[str, Flags] = {
    "fp8-tensorwise": {"fp8-format": "hybrid", "fp8-recipe": "tensorwise"},
    "fp8-blockwise": {"fp8-format": "e4m3", "fp8-recipe": "blockwise"},
    "mxfp8": {"fp8-format": "e4m3", "fp8-recipe": "mxfp8"},
    "nvfp4": {"fp4-format": "e2m1", "fp4-recipe": "nvfp4"},
}
# As in the built-in trainer, where one learning rate serves Muon and AdamW.
MUON: Flags = {
    "optimizer": "muon",
    "muon-extra-scale-factor": 0.2,
    "muon-momentum": 0.95,
    "muon-nesterov": True,
}
DEFAULT_CONNECTIONS = "8"  # CUDA's. FSDP refuses 1, which tp and cp otherwise need


def export(run: Run) -> Launch:
    problem, recipe, model = run.problem, run.recipe, run.problem.model
    check_expressible(problem, "megatron")
    values = (
        _model(model, problem.job.seq_len) | _attention(model) | _experts(model) | _job(problem)
    )
    values |= (
        _layout(problem, recipe)
        | _sharding(problem, recipe)
        | _memory(model, recipe)
        | _precision(recipe)
    )
    changes = [YOURS]
    if recipe.optimizer == "muon":
        changes.append("Install emerging-optimizers.")
    if problem.job.lengths:
        changes.append(f"Feed it {batches(problem)}.")
    if not model.learned_positions:
        changes.append("If your checkpoint scales RoPE, add its flags, such as --use-rope-scaling.")
    if model.experts:
        changes.append("Add your load balancing, such as --moe-aux-loss-coeff.")
    one_connection = recipe.tp * recipe.cp > 1 and recipe.zero not in SHARDING
    return Launch(
        command=[*torchrun(problem.cluster), [SCRIPT], *flags(values)],
        example="pretrain_gpt.py --mock-data --tokenizer-type NullTokenizer --train-iters 20",
        environment={"CUDA_DEVICE_MAX_CONNECTIONS": "1" if one_connection else DEFAULT_CONNECTIONS},
        changes=changes,
    )


def logging_every_step(launch: Launch) -> Launch:
    return launch.with_flags({"log-interval": 1, "log-memory-interval": 1})


def _model(model: Model, seq_len: int) -> Flags:
    clamped = model.activation == "clamped_swiglu"
    return {
        "num-layers": model.layers,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.ffn_hidden or model.expert_ffn_hidden,
        "vocab-size": model.vocab,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        "swiglu": model.activation == "silu",
        "no-bias-gelu-fusion": model.activation == "gelu",
        **(
            {"quick-geglu": True, "activation-func-clamp-value": 7.0, "glu-linear-offset": 1.0}
            if clamped
            else {}
        ),
        "normalization": {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}[model.norm],
        "norm-epsilon": model.norm_eps,
        "disable-bias-linear": not model.mlp_bias,
        "add-qkv-bias": model.qkv_bias,
        "attention-dropout": 0.0,
        "hidden-dropout": 0.0,
        "position-embedding-type": "learned_absolute" if model.learned_positions else "rope",
        "max-position-embeddings": model.learned_positions or seq_len,
        "rotary-base": None if model.learned_positions else round(model.rope_theta),
    }


def _attention(model: Model) -> Flags:
    values: Flags = {
        "num-attention-heads": model.heads,
        "kv-channels": model.head_dim,
        "qk-layernorm": model.qk_norm == "per_head" or bool(model.kv_lora_rank),
        "softmax-type": "learnable" if model.attention_sinks else None,
    }
    if model.kv_lora_rank:
        return values | {
            "multi-latent-attention": True,
            "q-lora-rank": model.q_lora_rank,
            "kv-lora-rank": model.kv_lora_rank,
            "qk-head-dim": model.head_dim,
            "qk-pos-emb-head-dim": model.rope_head_dim,
            "v-head-dim": model.head_dim,
            "rope-type": "rope",
            "no-rope-fusion": True,  # here it has that only for YaRN
        }
    if model.kv_heads < model.heads:
        values |= {"group-query-attention": True, "num-query-groups": model.kv_heads}
    if model.sliding_window:  # its window does not count the token itself
        windowed = [int(model.window_of(layer) is not None) for layer in range(model.layers)]
        values |= {"window-size": f"{model.sliding_window - 1},0"}
        values |= {
            "window-attn-skip-freq": None if all(windowed) else str(windowed).replace(" ", "")
        }
    return values


def _experts(model: Model) -> Flags:
    if not model.experts:
        return {}
    groups = {
        "moe-router-num-groups": model.expert_groups,
        "moe-router-group-topk": model.expert_groups_per_token,
    }
    return {
        "num-experts": model.experts,
        "moe-ffn-hidden-size": model.expert_ffn_hidden,
        "moe-shared-expert-intermediate-size": model.shared_expert_ffn_hidden or None,
        "moe-layer-freq": f"[0]*{model.dense_layers}+[1]*{model.expert_layers}"
        if model.dense_layers
        else None,
        "moe-router-topk": model.experts_per_token,
        "moe-router-score-function": model.router,
        "moe-router-pre-softmax": not model.normalized_routing,
        "moe-router-topk-scaling-factor": model.routing_scale if model.routing_scale != 1 else None,
        **(groups if model.routes_by_group else {}),
        "moe-token-dispatcher-type": "alltoall",
        "moe-grouped-gemm": True,
    }


def _job(problem: Problem) -> Flags:
    job = problem.job
    return {
        "seq-length": job.seq_len,
        "global-batch-size": job.global_batch,
        "train-iters": steps_of(problem),
        "lr": job.learning_rate,
        "adam-beta2": ADAM_BETAS[1],
        "adam-eps": job.adam_eps,
        "clip-grad": job.grad_clip or 0.0,
        "seed": job.seed or None,  # it refuses 0
    }


def _layout(problem: Problem, recipe: Recipe) -> Flags:
    values: Flags = {
        "micro-batch-size": recipe.micro_batch,
        "tensor-model-parallel-size": recipe.tp,
        "sequence-parallel": recipe.sequence_parallel,
        "tp-comm-overlap": recipe.tp_overlap,
        "context-parallel-size": recipe.cp,
        "cp-comm-type": "a2a" if recipe.cp > 1 and needs_whole_sequences(problem.model) else None,
        "pipeline-model-parallel-size": recipe.pp,
    }
    if problem.model.layers % (recipe.pp * recipe.vpp):
        layers = (f"t*{len(chunk)}" * bool(chunk) for chunk in problem.chunks(recipe, "blocks"))
        values["pipeline-model-parallel-layout"] = f"E{'|'.join(layers)}L"
    elif recipe.vpp > 1:
        values["num-virtual-stages-per-pipeline-rank"] = recipe.vpp
    if problem.model.experts:
        values["expert-model-parallel-size"] = recipe.ep
        values["expert-tensor-parallel-size"] = max(1, recipe.tp // recipe.ep)
    return values


def _sharding(problem: Problem, recipe: Recipe) -> Flags:
    copies = recipe.shard_group and problem.dp(recipe) * recipe.cp // recipe.shard_group
    values: Flags = {
        **(MUON if recipe.optimizer == "muon" else {"optimizer": "adam"}),
        "overlap-grad-reduce": True,
        "use-distributed-optimizer": recipe.zero > 0,
        "overlap-param-gather": recipe.zero > 0,
        "num-distributed-optimizer-instances": copies,
    }
    if recipe.zero not in SHARDING:
        return values
    return values | {
        "use-megatron-fsdp": True,
        "data-parallel-sharding-strategy": SHARDING[recipe.zero],
        "megatron-fsdp-main-grads-dtype": recipe.grad_dtype,
        "no-gradient-accumulation-fusion": True,
        "ckpt-format": "fsdp_dtensor",
    }


def _memory(model: Model, recipe: Recipe) -> Flags:
    values: Flags = {
        "attention-backend": "unfused" if recipe.attention_kernel == "math" else None,
        "cross-entropy-loss-fusion": recipe.fused_loss,
        "cpu-offloading-num-layers": model.layers - 1
        if "activations" in offloaded(recipe.offload)
        else None,
    }
    if recipe.steps_on_host:
        values |= {"optimizer-cpu-offload": True, "optimizer-offload-fraction": 1.0}
        values["use-precision-aware-optimizer"] = True
    if recipe.recompute == "attention":
        values |= {"recompute-granularity": "selective", "recompute-modules": "core_attn"}
    if recipe.recompute == "full":
        some = recomputed_layers(
            recipe.recompute_share, -(-model.layers // (recipe.pp * recipe.vpp))
        )
        method, layers = ("uniform", 1) if recipe.recompute_share == 1 else ("block", some)
        values |= {
            "recompute-granularity": "full",
            "recompute-method": method,
            "recompute-num-layers": layers,
        }
    return values


def _precision(recipe: Recipe) -> Flags:
    wide, last = computing_format(recipe.precision), recipe.bf16_last_layers
    in_bf16 = {
        "first-last-layers-bf16": True,
        "num-layers-at-start-in-bf16": 0,
        "num-layers-at-end-in-bf16": last,
    }
    return {
        "bf16": wide == "bf16",
        "fp16": wide == "fp16",
        "grad-reduce-in-bf16": recipe.grad_dtype == "bf16",
        "accumulate-allreduce-grads-in-fp32": wide != "fp32" and recipe.grad_dtype == "fp32",
        **FORMATS.get(recipe.format_name, {}),
        **(in_bf16 if last else {}),
    }
