"""These are the recipes, models and jobs that Megatron cannot be told to run."""

from autotune.frameworks.limits import NO_FLASH_1, Limit
from autotune.schema.layer_pattern import MAMBA, MLP
from autotune.schema.model import Model
from autotune.schema.model_blocks import scans_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS

MAMBA_CONV_KERNEL = 4


def needs_whole_sequences(model: Model) -> bool:
    """Return whether attention has a window or sinks, which ring attention cannot run."""
    return bool(model.sliding_window) or model.attention_sinks


def _scans_suit(problem: Problem, precision: str) -> bool:
    """Return whether the first projection of each scan has a width that this precision takes."""
    if precision not in LOW_PRECISIONS:
        return True
    multiple = 32 if precision == "mxfp8" else 16
    return all(scan.projected_width % multiple == 0 for scan in scans_of(problem.model))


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
        "under 16 bits, a scan's first projection needs a width that 16 divides, or 32 in mxfp8",
        _scans_suit,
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
        "model.v_head_dim without latent attention": (
            model.v_head_dim not in (None, model.head_dim) and not model.kv_lora_rank
        ),
        "model.rope_share with latent attention": model.kv_lora_rank and model.rope_share != 1,
        "model.mtp_layers with learned positions": model.mtp_layers and model.learned_positions,
        **(_unsupported_in_a_hybrid(model) if model.layer_pattern else {}),
    }


def _unsupported_in_a_hybrid(model: Model) -> dict[str, object]:
    return {
        "latent attention in a hybrid": model.kv_lora_rank,
        "model.sliding_window in a hybrid": model.sliding_window,
        "biases in a hybrid": model.mlp_bias,  # its one switch would give the scans biases too
        f"Mamba-2 with model.conv_kernel={model.conv_kernel}": (
            model.has(MAMBA) and model.conv_kernel != MAMBA_CONV_KERNEL
        ),
        # Its parser would take the pattern for a flag.
        "a model.layer_pattern that begins with an MLP": model.pattern.startswith(MLP),
    }


def _has_activation(model: Model) -> bool:
    """Return whether Megatron has the model's activation function for its kind of MLP."""
    if model.gated_mlp:
        return model.activation in ("silu", "clamped_swiglu")
    # Only the kernel that also adds the bias has the tanh form.
    has_tanh_form = model.activation == "gelu_tanh" and model.mlp_bias
    return model.activation in ("gelu", "relu2") or has_tanh_form
