"""These are the recipes, models and jobs that Megatron cannot be told to run."""

from autotune.frameworks.limits import NO_FLASH_1, Limit
from autotune.schema.model import Model
from autotune.schema.problem import Problem


def needs_whole_sequences(model: Model) -> bool:
    """Return whether attention has a window or sinks, which ring attention cannot run."""
    return bool(model.sliding_window) or model.attention_sinks


LIMITS = (
    Limit(
        "with a window or sinks, cp deals out the heads, so tp x cp must divide model.kv_heads",
        lambda problem, tp, cp: (
            cp == 1
            or not needs_whole_sequences(problem.model)
            or problem.model.kv_heads % (tp * cp) == 0
        ),
    ),
    Limit(
        "experts with biases cannot be split by tp, so ep must be at least tp",
        lambda problem, tp, ep: ep >= tp or not (problem.model.experts and problem.model.mlp_bias),
    ),
    Limit(
        "experts under tp need sequence parallelism",
        lambda problem, tp, sequence_parallel: (
            sequence_parallel or tp == 1 or not problem.model.experts
        ),
    ),
    Limit(
        "a pipeline cannot offload activations",
        lambda _, pp, offload: pp == 1 or "activations" not in offload,
    ),
    Limit(
        "an offloaded optimizer needs zero=1",
        lambda _, offload, zero: zero == 1 or "optimizer" not in offload,
    ),
    Limit(
        "experts are sharded over all their ranks",
        lambda problem, shard_group: not (shard_group and problem.model.experts),
    ),
    NO_FLASH_1,
    Limit(
        "cp needs a fused attention kernel",
        lambda _, cp, attention_kernel: cp == 1 or attention_kernel == "flash",
    ),
    Limit(
        "offloaded activations cannot also be recomputed",
        lambda _, offload, recompute: recompute == "none" or "activations" not in offload,
    ),
    Limit(
        "only recompute=full takes a share of the layers",
        lambda _, recompute, recompute_share: recompute == "full" or recompute_share == 1,
    ),
    Limit("norms are always fused", lambda _, fused_norm: fused_norm),
    Limit(
        "Muon runs on the device, under zero=0 or 1, without a shard group",
        lambda _, offload, zero, shard_group, optimizer: (
            optimizer == "adamw" or (zero <= 1 and not shard_group and "optimizer" not in offload)
        ),
    ),
    Limit(
        "Muon does not run in fp16",
        lambda _, optimizer, precision: (optimizer, precision) != ("muon", "fp16"),
    ),
    Limit(
        "the layers in BF16 must all be on the last stage",
        lambda problem, pp, bf16_last_layers: bf16_last_layers <= problem.model.layers // pp,
    ),
)


def unsupported_settings(problem: Problem) -> dict[str, object]:
    """Return the settings that the export cannot describe, each true if the problem has it."""
    model = problem.model
    has_other_biases = model.out_bias != model.mlp_bias or (model.mlp_bias and not model.qkv_bias)
    return {
        f"job.adapter={problem.job.adapter}": problem.job.adapter != "none",
        f"model.activation={model.activation} in this MLP": not _has_activation(model),
        "model.post_norms": model.post_norms,
        "model.qk_norm=full_width": model.qk_norm == "full_width",
        "model.qk_norm with latent attention": model.kv_lora_rank and model.qk_norm != "none",
        "this mix of biases": has_other_biases,
        "a sigmoid router without model.normalized_routing": (
            model.router == "sigmoid" and not model.normalized_routing
        ),
    }


def _has_activation(model: Model) -> bool:
    """Return whether Megatron has the model's activation function for its kind of MLP."""
    if model.gated_mlp:
        return model.activation in ("silu", "clamped_swiglu")
    # Only the kernel that also adds the bias has the tanh form.
    return model.activation == "gelu" or (model.activation == "gelu_tanh" and model.mlp_bias)
