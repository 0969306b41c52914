"""These are the recipes, models and jobs that torchtitan cannot be told to run."""

from autotune.frameworks.limits import Limit
from autotune.rules.counts import micro_batches_of
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS


def family_of(model: Model) -> str:
    """Return the one of torchtitan's models from whose layers the export builds this one."""
    return "qwen3" if model.qk_norm == "per_head" else "llama3"


def _has_schedule(
    problem: Problem, tp: int, cp: int, pp: int, micro_batch: int, vpp: int, pp_schedule: str
) -> bool:
    if pp_schedule == "1f1b":
        return micro_batches_of(problem, tp, cp, pp, micro_batch) >= pp
    return pp_schedule != "zero_bubble" or vpp > 1


LIMITS = (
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
    Limit(
        "the export has no layout for Muon's matrices",
        lambda _, optimizer: optimizer == "adamw",
        export_only=True,
    ),
    Limit(
        "experts have no NVFP4",
        lambda problem, precision: precision != "nvfp4" or not problem.model.experts,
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
    return {
        f"job.adapter={job.adapter}": job.adapter != "none",
        "an MLP other than SwiGLU": not model.gated_mlp or model.activation != "silu",
        "norms other than an RMSNorm before each block": (
            model.norm != "rmsnorm" or model.post_norms
        ),
        f"model.dropout={model.dropout}": model.dropout,
        "biases": model.qkv_bias or model.out_bias or model.mlp_bias,
        "model.learned_positions": model.learned_positions,
        "model.sliding_window": model.sliding_window and model.sliding_window < job.seq_len,
        "model.attention_sinks": model.attention_sinks,
        "latent attention": model.kv_lora_rank,
        "model.qk_norm=full_width": model.qk_norm == "full_width",
        "a model.head_dim other than hidden / heads": (
            family_of(model) == "llama3" and model.head_dim * model.heads != model.hidden
        ),
        "experts other than Qwen 3's": model.experts and not _has_qwen3_experts(model),
    }


def _has_qwen3_experts(model: Model) -> bool:
    return (
        family_of(model) == "qwen3"
        and model.router == "softmax"
        and model.normalized_routing
        and model.routing_scale == 1
        and not (model.shared_expert_ffn_hidden or model.dense_layers or model.routes_by_group)
    )
