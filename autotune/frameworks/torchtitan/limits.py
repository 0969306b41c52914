"""These are the recipes, models and jobs that torchtitan cannot be told to run."""

from autotune.frameworks.blocks import variations
from autotune.frameworks.limits import Limit
from autotune.frameworks.nodes import WHOLE_NODES
from autotune.frameworks.torchtitan import attention
from autotune.frameworks.torchtitan.families import (
    DEEPSEEK_V3,
    GPT_OSS,
    LLAMA3,
    QWEN3,
    QWEN3_5,
    attention_interval,
    family_of,
)
from autotune.rules.counts import micro_batches_of
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS
from autotune.schema.stages import stage_counts

GPT_OSS_HEADS = (64, 8, 64)  # heads, KV heads and their size
GPT_OSS_WINDOW = 128
QWEN3_5_KEYS = ("layer_pattern", "attention_gate", "rope_share", "shared_expert_gate")
QWEN3_5_CONV_KERNEL, QWEN3_5_NORM_EPS = 4, 1e-6


def _has_schedule(
    problem: Problem, tp: int, cp: int, pp: int, micro_batch: int, vpp: int, pp_schedule: str
) -> bool:
    if pp_schedule == "1f1b":
        return micro_batches_of(problem, tp, cp, pp, micro_batch) >= pp
    return pp_schedule != "zero_bubble" or vpp > 1


LIMITS = (
    WHOLE_NODES,
    Limit(
        "only the first and the last chunk may have no layers",
        lambda _, stage_layers: stage_layers is None or all(stage_counts(stage_layers)[1:-1]),
    ),
    Limit(
        "the export has no cp for DeltaNet",
        lambda problem, cp: cp == 1 or family_of(problem.model) is not QWEN3_5,
        export_only=True,
    ),
    Limit(
        "the experts of Qwen 3.5 cannot be split by tp, so ep must be at least tp",
        lambda problem, tp, ep: (
            ep >= tp or not (problem.model.experts and family_of(problem.model) is QWEN3_5)
        ),
    ),
    Limit(
        "the export quantises none of Qwen 3.5's layers",
        lambda problem, precision: (
            precision not in LOW_PRECISIONS or family_of(problem.model) is not QWEN3_5
        ),
        export_only=True,
    ),
    Limit(
        "1F1B needs as many micro-batches as stages, and zero_bubble needs a vpp above 1",
        _has_schedule,
    ),
    Limit("an ep above 1 must be at least tp", lambda _, tp, ep: ep == 1 or ep >= tp),
    Limit(
        "DeepEP and HybridEP need an ep above 1",
        lambda _, ep, moe_dispatcher: ep > 1 or moe_dispatcher == "alltoall",
    ),
    Limit(
        "DeepEP cannot pad tokens, as a precision under 16 bits needs",
        lambda _, moe_dispatcher, precision: (
            moe_dispatcher != "deepep" or precision not in LOW_PRECISIONS
        ),
    ),
    Limit(
        "with cp, sequence parallelism needs 2 x cp x tp to divide job.seq_len",
        lambda problem, tp, cp, sequence_parallel: (
            cp == 1 or not sequence_parallel or problem.job.seq_len % (2 * cp * tp) == 0
        ),
    ),
    Limit(
        "cp, and an ep above tp, shard the weights",
        lambda _, tp, cp, ep, zero: zero or (cp == 1 and ep <= tp),
    ),
    Limit(
        "a shard group must hold whole groups of cp and of ep",
        lambda _, tp, cp, ep, shard_group: (
            not shard_group or (shard_group % cp == 0 and shard_group * tp % ep == 0)
        ),
    ),
    *attention.LIMITS,
    Limit(
        "the export has no layout for Muon's matrices",
        lambda _, optimizer: optimizer == "adamw",
        export_only=True,
    ),
    Limit(
        "experts have no NVFP4",
        lambda problem, precision: precision != "nvfp4" or not problem.model.experts,
    ),
    Limit(
        "under tp, quantising gpt-oss would add its attention's output bias once for each rank",
        lambda problem, tp, precision: (
            tp == 1 or precision not in LOW_PRECISIONS or family_of(problem.model) is not GPT_OSS
        ),
        export_only=True,
    ),
    Limit("fp8 is scaled by row", lambda _, scaling: scaling != "tensorwise"),
    Limit(
        "the experts of all layers are quantised alike",
        lambda problem, bf16_last_layers: not (bf16_last_layers and problem.model.experts),
    ),
    Limit(
        "gradients are summed in fp32, which needs master weights",
        lambda _, master_weights: master_weights,
    ),
    Limit("gradients are summed in fp32", lambda _, grad_dtype: grad_dtype == "fp32"),
    Limit(
        "CUDA graphs cannot go with a pipeline, with an offload, or with expert parallelism",
        lambda _, pp, ep, offload, cuda_graphs: (
            not cuda_graphs or (pp == 1 and offload == "none" and ep == 1)
        ),
    ),
)


def unsupported_settings(problem: Problem) -> dict[str, object]:
    """Return the settings that the export cannot describe, each true if the problem has it."""
    model, job = problem.model, problem.job
    family = family_of(model)
    settings: dict[str, object] = {
        f"job.adapter={job.adapter}": job.adapter != "none",
        "norms other than an RMSNorm before each block": (
            model.norm != "rmsnorm" or model.post_norms
        ),
        f"model.dropout={model.dropout}": model.dropout,
        "model.learned_positions": model.learned_positions,
        "model.qk_norm=full_width": model.qk_norm == "full_width",
        "tied embeddings in this family": model.tied_embeddings and family not in (LLAMA3, QWEN3),
    }
    if family is not DEEPSEEK_V3:
        settings[f"model.v_head_dim={model.v_head_dim}"] = "v_head_dim" in variations(model)
    if family is not QWEN3_5:
        varied = variations(model)
        settings |= {varied[key]: True for key in QWEN3_5_KEYS if key in varied}
    if family is GPT_OSS:
        return settings | {"attention sinks in layers other than gpt-oss's": not _is_gpt_oss(model)}
    return settings | {
        "an MLP other than SwiGLU": not model.gated_mlp or model.activation != "silu",
        "biases": model.qkv_bias or model.out_bias or model.mlp_bias,
        "model.sliding_window": model.sliding_window and model.sliding_window < job.seq_len,
        "a model.head_dim other than hidden / heads": (
            family is LLAMA3 and model.head_dim * model.heads != model.hidden
        ),
        "latent attention in layers other than DeepSeek-V3's": (
            family is DEEPSEEK_V3 and not _is_deepseek_v3(model)
        ),
        "DeltaNet in layers other than Qwen 3.5's": family is QWEN3_5 and not _is_qwen3_5(model),
        "experts other than Qwen 3's": (
            model.experts and family in (LLAMA3, QWEN3) and not _has_qwen3_experts(model)
        ),
    }


def _has_plain_routing(model: Model) -> bool:
    return (
        model.router == "softmax"
        and model.normalized_routing
        and model.routing_scale == 1
        and not (model.dense_layers or model.routes_by_group)
    )


def _has_qwen3_experts(model: Model) -> bool:
    is_qwen3 = family_of(model) is QWEN3
    return is_qwen3 and _has_plain_routing(model) and not model.shared_expert_ffn_hidden


def _is_deepseek_v3(model: Model) -> bool:
    if not (model.experts and model.shared_expert_ffn_hidden):
        return False
    has_whole_shared_experts = model.shared_expert_ffn_hidden % model.expert_ffn_hidden == 0
    return has_whole_shared_experts and model.qk_norm == "none" and not model.attention_sinks


def _is_gpt_oss(model: Model) -> bool:
    """Return whether the model has the heads, the window and the experts that are built in."""
    windows = [model.window_of(layer) or None for layer in range(model.layers)]
    return (
        (model.heads, model.kv_heads, model.head_dim) == GPT_OSS_HEADS
        and windows == [None if layer % 2 else GPT_OSS_WINDOW for layer in range(model.layers)]
        and (model.activation, model.gated_mlp, model.qk_norm) == ("clamped_swiglu", True, "none")
        and all((model.qkv_bias, model.out_bias, model.mlp_bias, model.experts))
        and _has_plain_routing(model)
        and not model.shared_expert_ffn_hidden
    )


def _is_qwen3_5(model: Model) -> bool:
    has_its_experts = _has_plain_routing(model) and model.shared_expert_gate
    return (
        attention_interval(model) is not None
        and (model.attention_gate, model.qk_norm) == (True, "per_head")
        and (model.conv_kernel, model.norm_eps) == (QWEN3_5_CONV_KERNEL, QWEN3_5_NORM_EPS)
        and model.rope_share > 0
        and (has_its_experts or not model.experts)
    )
