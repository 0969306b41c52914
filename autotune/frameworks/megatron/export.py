"""Export a run as the flags of Megatron-LM's pretrain_gpt.py, or of its pretrain_hybrid.py."""

import math

from autotune.frameworks.blocks import TRANSFORMER_BLOCKS
from autotune.frameworks.hyperparameters import left_to_the_user, stated_values
from autotune.frameworks.launch import (
    SCRIPT,
    Launch,
    describe_batches,
    flags,
    steps_of,
    tf32_environment,
    torchrun,
)
from autotune.frameworks.megatron.experts import OVERLAP, expert_flags
from autotune.frameworks.megatron.hybrid import (
    PATTERN,
    layers_in_megatron,
    scan_flags,
    written_pattern,
)
from autotune.frameworks.megatron.kept import kept_environment, with_kept_flags
from autotune.frameworks.megatron.keys import (
    CONNECTIONS,
    FLAGS,
    LAYOUT,
    SHARDING_STRATEGIES,
    VIRTUAL_STAGES,
    Flags,
)
from autotune.frameworks.megatron.limits import needs_no_dropout, needs_whole_sequences
from autotune.schema.formats import computing_format
from autotune.schema.job import STATED_DROPOUT
from autotune.schema.layer_pattern import ATTENTION, DELTANET, MAMBA
from autotune.schema.model import Model
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.recompute_modules import recomputed_modules
from autotune.schema.run import Run
from autotune.schema.strategies import recomputed_layers
from autotune.workload.blocks.block import Block
from autotune.workload.blocks.deltanet import GatedDeltaNet
from autotune.workload.blocks.latent_experts import LatentExperts
from autotune.workload.blocks.mamba import Mamba
from autotune.workload.blocks.multi_token import MtpProjection

WRITTEN_FIELDS = (
    *FLAGS,
    *("vpp", "pp_schedule", "offload", "zero", "shard_group", "optimizer"),
    *("attention_kernel", "recompute", "recompute_share"),
    *("precision", "scaling", "bf16_last_layers", "grad_dtype", "fp8_param_gather"),
    *("expert_tp", "expert_kernel", "moe_dispatcher", "moe_overlap"),
    *("sharding_backend", "sharded_loading", "dp_overlap"),
    *("recompute_modules", "loss_kernel", "cuda_graphs"),
)
WRITTEN_BLOCKS: tuple[type[Block], ...] = (
    *TRANSFORMER_BLOCKS,
    Mamba,
    GatedDeltaNet,
    LatentExperts,
    MtpProjection,
)
VARIED_KEYS = (
    *("layer_pattern", "attention_gate", "v_head_dim", "rope_share"),
    *("shared_expert_gate", "activation"),
)
LOW_PRECISION_FLAGS: dict[str, Flags] = {
    "fp8-tensorwise": {"fp8-format": "hybrid", "fp8-recipe": "tensorwise"},
    "fp8-blockwise": {"fp8-format": "e4m3", "fp8-recipe": "blockwise"},
    "mxfp8": {"fp8-format": "e4m3", "fp8-recipe": "mxfp8"},
    "nvfp4": {"fp4-format": "e2m1", "fp4-recipe": "nvfp4"},
}
# As in the built-in trainer, one learning rate serves Muon and AdamW.
MUON_FLAGS: Flags = {"optimizer": "muon", "muon-extra-scale-factor": 0.2}
HYPERPARAMETER_FLAGS = {"learning_rate": "lr", "adam_eps": "adam-eps", "grad_clip": "clip-grad"}
EXAMPLE_FLAGS = "--mock-data --tokenizer-type NullTokenizer --train-iters 20"
ACTIVATION_FLAGS: dict[str, Flags] = {
    "silu": {"swiglu": True},
    "gelu": {"no-bias-gelu-fusion": True},
    "relu2": {"squared-relu": True},
    "clamped_swiglu": {
        "quick-geglu": True,
        "activation-func-clamp-value": 7.0,
        "glu-linear-offset": 1.0,
    },
}
CUDA_DEFAULT_CONNECTIONS = "8"


def export(run: Run) -> Launch:
    """Return the launch, which has no files because everything is a flag."""
    problem, recipe, model = run.problem, run.recipe, run.problem.model
    values = {
        **_model(model, problem.job.seq_len),
        **_attention(model),
        **scan_flags(model),
        **_experts(model),
        **_dropout(problem, recipe),
        **_job(problem),
        **recipe_flags(problem, recipe),
    }
    values = with_kept_flags(values, run.kept, recipe)
    example = f"pretrain_{'hybrid' if model.layer_pattern else 'gpt'}.py {EXAMPLE_FLAGS}"
    return Launch(
        command=[*torchrun(problem.cluster), [SCRIPT], *flags(values)],
        example=example if problem.job.states("learning_rate") else f"{example} --lr YOUR_RATE",
        environment={
            CONNECTIONS: connections(recipe, values),
            **graph_environment(values),
            **tf32_environment(problem.job),
            **kept_environment(values),
        },
        changes=_changes(problem, recipe, values),
    )


def recipe_flags(problem: Problem, recipe: Recipe) -> Flags:
    """Return the flags that depend on the recipe."""
    return {
        **_layout(problem, recipe),
        **_sharding(problem, recipe),
        **_memory(problem.model, recipe),
        **_precision(problem.model, recipe),
        **_cuda_graphs(problem.model, recipe),
    }


def connections(recipe: Recipe, values: Flags) -> str:
    """Return CUDA_DEVICE_MAX_CONNECTIONS for a recipe with these flags.

    tp and cp need one connection. FSDP refuses that, and it would undo the overlap of ep.
    """
    overlaps_ep = values.get(OVERLAP)
    needs_one = recipe.tp * recipe.cp > 1 and not _uses_fsdp(recipe) and not overlaps_ep
    return "1" if needs_one else CUDA_DEFAULT_CONNECTIONS


def graph_environment(values: Flags) -> dict[str, str]:
    """Return the variable without which Megatron refuses graphs beside expandable segments."""
    has_graphs = values.get("cuda-graph-impl") == "transformer_engine"
    return {"NCCL_GRAPH_REGISTER": "0"} if has_graphs else {}


def _changes(problem: Problem, recipe: Recipe, values: Flags) -> list[str]:
    job = problem.job
    writes_dropout = "hidden-dropout" in values
    changes = [left_to_the_user(job, writes_dropout=writes_dropout)]
    if not writes_dropout:
        changes.append(
            "Its --attention-dropout and --hidden-dropout default to 0.1. The estimate is for 0, "
            "which model.dropout=0 writes."
        )
    if recipe.moe_dispatcher not in ("alltoall", "allgather"):
        changes.append(f"Install DeepEP for recipe.moe_dispatcher={recipe.moe_dispatcher}.")
    if values.get("cross-entropy-fusion-impl") == "te":
        changes.append("Install Transformer Engine 2.19 or later, for its cross-entropy.")
    if not job.states("learning_rate"):
        changes.append("Add --lr, without which it does not start.")
    if job.states("seed") and not job.seed:
        changes.append("Add another --seed, since it refuses job.seed=0.")
    if recipe.optimizer == "muon":
        changes.append("Install emerging-optimizers.")
        changes.append("Set Muon's momentum. Trials use --muon-momentum 0.95 --muon-nesterov.")
    if job.lengths:
        changes.append(f"Feed it {describe_batches(problem)}.")
    if problem.model.has(MAMBA):
        changes.append("Install mamba-ssm and causal-conv1d.")
    if problem.model.has(DELTANET):
        changes.append("Install flash-linear-attention.")
    if _positions(problem.model) == "rope":
        changes.append("If your checkpoint scales RoPE, add its flags, such as --use-rope-scaling.")
    if problem.model.experts:
        changes.append("Add your load balancing, such as --moe-aux-loss-coeff.")
    return changes


def _uses_fsdp(recipe: Recipe) -> bool:
    return recipe.zero >= 2


def _copied(recipe: Recipe, *fields: str) -> Flags:
    """Return the flags that take these fields' values as they are."""
    return {FLAGS[field]: getattr(recipe, field) for field in fields}


def _positions(model: Model) -> str:
    if model.learned_positions:
        return "learned_absolute"
    return "rope" if model.rope_share and model.has(ATTENTION) else "none"


def _model(model: Model, seq_len: int) -> Flags:
    has_rope = _positions(model) == "rope"
    return {
        "num-layers": layers_in_megatron(model, model.layers),
        "mtp-num-layers": model.mtp_layers or None,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.ffn_hidden or model.expert_ffn_hidden or None,
        "vocab-size": model.vocab,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        **ACTIVATION_FLAGS.get(model.activation, {}),
        "normalization": {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}[model.norm],
        "norm-epsilon": model.norm_eps,
        "disable-bias-linear": not model.mlp_bias,
        "add-qkv-bias": model.qkv_bias,
        "position-embedding-type": _positions(model),
        "max-position-embeddings": model.learned_positions or seq_len,
        "rotary-base": round(model.rope_theta) if has_rope else None,
        "rotary-percent": model.rope_share if has_rope and model.rope_share < 1 else None,
    }


def _attention(model: Model) -> Flags:
    if not model.has(ATTENTION):
        # Megatron asks for heads all the same, and for tp to divide them.
        return {"num-attention-heads": model.mamba_groups or model.delta_key_heads or model.hidden}
    values: Flags = {
        "num-attention-heads": model.heads,
        "kv-channels": model.head_dim,
        "qk-layernorm": model.qk_norm == "per_head" or bool(model.kv_lora_rank),
        "softmax-type": "learnable" if model.attention_sinks else None,
        "attention-output-gate": model.attention_gate,
    }
    if model.kv_lora_rank:
        return values | {
            "multi-latent-attention": True,
            "q-lora-rank": model.q_lora_rank,
            "kv-lora-rank": model.kv_lora_rank,
            "qk-head-dim": model.head_dim,
            "qk-pos-emb-head-dim": model.rope_head_dim,
            "v-head-dim": model.v_head_dim or model.head_dim,
            "rope-type": "rope",
            "no-rope-fusion": True,  # latent attention fuses only YaRN
        }
    if model.kv_heads < model.heads:
        values |= {"group-query-attention": True, "num-query-groups": model.kv_heads}
    if model.sliding_window:
        # Megatron's window does not count the token itself.
        values["window-size"] = f"{model.sliding_window - 1},0"
        windowed = ["1" if model.window_of(layer) else "0" for layer in range(model.layers)]
        if "0" in windowed:
            values["window-attn-skip-freq"] = f"[{','.join(windowed)}]"
    return values


def _experts(model: Model) -> Flags:
    if not model.experts:
        return {}
    values: Flags = {
        "num-experts": model.experts,
        "moe-ffn-hidden-size": model.expert_ffn_hidden,
        "moe-shared-expert-intermediate-size": model.shared_expert_ffn_hidden or None,
        "moe-shared-expert-gate": model.shared_expert_gate,
        "moe-latent-size": model.moe_latent,
    }
    if model.dense_layers and not model.layer_pattern:
        values["moe-layer-freq"] = f"[0]*{model.dense_layers}+[1]*{model.expert_layers}"
    values |= {
        "moe-router-topk": model.experts_per_token,
        "moe-router-score-function": model.router,
        "moe-router-pre-softmax": not model.normalized_routing,
    }
    if model.routing_scale != 1:
        values["moe-router-topk-scaling-factor"] = model.routing_scale
    if model.routes_by_group:
        values["moe-router-num-groups"] = model.expert_groups
        values["moe-router-group-topk"] = model.expert_groups_per_token
    return values


def _dropout(problem: Problem, recipe: Recipe) -> Flags:
    """Return the dropouts, unless the user has said nothing and the recipe suits any."""
    dropout = problem.model.dropout
    is_needed = needs_no_dropout(
        recipe.recompute, recipe.recompute_modules, recipe.moe_overlap, recipe.cuda_graphs
    )
    if not (dropout or is_needed or STATED_DROPOUT in problem.job.stated):
        return {}
    return {"attention-dropout": dropout, "hidden-dropout": dropout}


def _job(problem: Problem) -> Flags:
    job = problem.job
    return {
        "seq-length": job.seq_len,
        "global-batch-size": job.global_batch,
        "train-iters": steps_of(problem),
        **stated_values(job, HYPERPARAMETER_FLAGS),
        "seed": job.seed or None,  # Megatron refuses 0
    }


def _layout(problem: Problem, recipe: Recipe) -> Flags:
    model = problem.model
    values = _copied(recipe, "micro_batch", "tp", "sequence_parallel", "tp_overlap", "cp")
    if recipe.cp > 1 and needs_whole_sequences(model):
        values["cp-comm-type"] = "a2a"
    values |= _copied(recipe, "pp")
    is_uneven = model.layers % (recipe.pp * recipe.vpp)
    if model.layer_pattern:
        values[PATTERN] = written_pattern(model, problem.chunks(recipe, "blocks"))
    elif is_uneven:
        chunks = problem.chunks(recipe, "blocks")
        layers = [f"t*{len(chunk)}" if chunk else "" for chunk in chunks]
        values[LAYOUT] = f"E{'|'.join(layers)}{'m' * model.mtp_layers}L"
    elif recipe.vpp > 1:
        values[VIRTUAL_STAGES] = recipe.vpp
    if model.experts:
        values |= expert_flags(recipe)
    return values


def _sharding(problem: Problem, recipe: Recipe) -> Flags:
    values: Flags = {
        **(MUON_FLAGS if recipe.optimizer == "muon" else {"optimizer": "adam"}),
        "overlap-grad-reduce": recipe.dp_overlap,
        "init-model-with-meta-device": _uses_fsdp(recipe) and recipe.sharded_loading,
    }
    if recipe.sharding_backend == "fsdp2":
        return values | {
            "use-torch-fsdp2": True,
            "torch-fsdp2-no-reshard-after-forward": recipe.zero == 2,
            "no-gradient-accumulation-fusion": True,
        }
    values["use-distributed-optimizer"] = recipe.zero > 0
    values["overlap-param-gather"] = recipe.zero > 0 and recipe.dp_overlap
    if recipe.shard_group:
        copies = problem.dp(recipe) * recipe.cp // recipe.shard_group
        values["num-distributed-optimizer-instances"] = copies
    if _uses_fsdp(recipe):
        values |= {
            "use-megatron-fsdp": True,
            "data-parallel-sharding-strategy": SHARDING_STRATEGIES[recipe.zero],
            "megatron-fsdp-main-grads-dtype": recipe.grad_dtype,
            "no-gradient-accumulation-fusion": True,
            "ckpt-format": "fsdp_dtensor",
        }
    return values


def _memory(model: Model, recipe: Recipe) -> Flags:
    values: Flags = {}
    if recipe.attention_kernel == "math":
        values["attention-backend"] = "unfused"
    values |= _copied(recipe, "fused_loss")
    if recipe.fused_loss and recipe.loss_kernel == "in_place":
        values["cross-entropy-fusion-impl"] = "te"
    if "activations" in offloaded(recipe.offload):
        values["cpu-offloading-num-layers"] = layers_in_megatron(model, model.layers) - 1
    if recipe.steps_on_host:
        values |= {
            "optimizer-cpu-offload": True,
            "optimizer-offload-fraction": 1.0,
            "use-precision-aware-optimizer": True,
        }
    return values | _recompute(model, recipe)


def _recompute(model: Model, recipe: Recipe) -> Flags:
    if recipe.recompute_modules:
        modules = recipe.recompute_modules.split("+")
        return {"recompute-granularity": "selective", "recompute-modules": modules}
    if recipe.recompute == "attention":
        return {"recompute-granularity": "selective", "recompute-modules": "core_attn"}
    if recipe.recompute != "full":
        return {}
    if recipe.recompute_share == 1:
        method, layers = "uniform", 1
    else:
        chunk_layers = math.ceil(model.layers / (recipe.pp * recipe.vpp))
        method, layers = "block", recomputed_layers(recipe.recompute_share, chunk_layers)
    return {
        "recompute-granularity": "full",
        "recompute-method": method,
        "recompute-num-layers": layers_in_megatron(model, layers),
    }


def _precision(model: Model, recipe: Recipe) -> Flags:
    dtype = computing_format(recipe.precision)
    values: Flags = {
        "bf16": dtype == "bf16",
        "fp16": dtype == "fp16",
        "grad-reduce-in-bf16": recipe.grad_dtype == "bf16",
        "accumulate-allreduce-grads-in-fp32": dtype != "fp32" and recipe.grad_dtype == "fp32",
        **LOW_PRECISION_FLAGS.get(recipe.format_name, {}),
        "fp8-param-gather": recipe.fp8_param_gather,
    }
    if recipe.bf16_last_layers:
        values |= {
            "first-last-layers-bf16": True,
            "num-layers-at-start-in-bf16": 0,
            "num-layers-at-end-in-bf16": layers_in_megatron(model, recipe.bf16_last_layers),
        }
    return values


def _cuda_graphs(model: Model, recipe: Recipe) -> Flags:
    """Return the flags that capture whole layers, or else the parts whose shapes never change."""
    if not recipe.cuda_graphs:
        return {}
    values: Flags = {"cuda-graph-impl": "transformer_engine"}
    if not model.experts:
        return values
    modules = ["attn", "mamba"] if model.has(MAMBA) else ["attn"]
    if "moe" not in recomputed_modules(recipe.recompute_modules):
        modules += ["moe_router", "moe_preprocess"]
    return values | {"cuda-graph-modules": modules}
