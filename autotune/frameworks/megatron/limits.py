"""These are the recipes, models and jobs that Megatron cannot be told to run."""

from autotune.frameworks.limits import Limit
from autotune.frameworks.megatron import attention
from autotune.frameworks.nodes import WHOLE_NODES
from autotune.schema.layer_pattern import MAMBA, MLP
from autotune.schema.model import Model
from autotune.schema.model_blocks import scans_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import LOW_PRECISIONS
from autotune.schema.recompute_modules import recomputed_modules
from autotune.schema.stages import stage_counts

MAMBA_CONV_KERNEL = 4
NEEDS_DISTRIBUTED_OPTIMIZER = (
    "the precision-aware optimizer needs a zero above 0, and not torch's FSDP2"
)


def names_muon_layout(problem: Problem) -> bool:
    """Return whether the profile knows `balanced_muon`. That of an earlier sweep does not."""
    return "balanced_muon" in problem.framework.usual


def needs_whole_sequences(model: Model) -> bool:
    """Return whether attention has a window or sinks, which ring attention cannot run."""
    return bool(model.sliding_window) or model.attention_sinks


def selective_modules(model: Model, recompute: str, recompute_modules: str | None) -> list[str]:
    """Return the modules that Megatron's selective recompute is given, if it is used."""
    if recompute_modules:
        return recompute_modules.split("+")
    if recompute == "attention":
        return ["core_attn"]
    if recompute != "mlp":
        return []
    if not model.experts:
        return ["mlp"]
    return ["mlp", "moe"] if model.has(MLP) else ["moe"]


def needs_no_dropout(
    recompute: str, recompute_modules: str | None, moe_overlap: bool, cuda_graphs: bool
) -> bool:
    """Return whether backward would have to draw dropout's masks again where it cannot."""
    if moe_overlap and recompute == "full":
        return True
    with_dropout = recomputed_modules(recompute_modules) & {"core_attn", "mlp"}
    return cuda_graphs and (recompute in ("attention", "mlp") or bool(with_dropout))


def _can_overlap_recompute(problem: Problem, recompute: str, modules: str | None) -> bool:
    if recompute == "full":
        return not problem.model.dropout and problem.model.mtp_layers <= 1
    return "moe" not in selective_modules(problem.model, recompute, modules)


def _has_one_recomputed_count(
    problem: Problem,
    pp: int,
    vpp: int,
    stage_layers: str | None,
    recompute: str,
    stage_recompute: str | None,
) -> bool:
    if stage_recompute is None:
        return True
    counts = stage_counts(stage_recompute)
    chunks = problem.split_layers(pp * vpp, stage_layers)
    in_megatron = tuple(min(max(counts), len(chunk)) for chunk in chunks)
    return recompute == "full" and any(counts) and counts == in_megatron


def _scans_suit(problem: Problem, precision: str) -> bool:
    """Return whether the first projection of each scan has a width that this precision takes."""
    if precision not in LOW_PRECISIONS:
        return True
    multiple = 32 if precision == "mxfp8" else 16
    return all(scan.projected_width % multiple == 0 for scan in scans_of(problem.model))


LIMITS = (
    WHOLE_NODES,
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
        "experts with biases cannot be split",
        lambda problem, expert_tp: expert_tp in (None, 1) or not problem.model.mlp_bias,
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
        "torch's FSDP2 has no pipelines, no expert parallelism and no tied embeddings",
        lambda problem, pp, ep, sharding_backend: (
            not sharding_backend or (pp == ep == 1 and not problem.model.tied_embeddings)
        ),
    ),
    Limit(
        "torch's FSDP2 needs zero=2 or 3",
        lambda _, sharding_backend, zero: not sharding_backend or zero >= 2,
    ),
    Limit(
        "torch's FSDP2 has no shard groups",
        lambda _, sharding_backend, shard_group: not (sharding_backend and shard_group),
    ),
    Limit(
        "torch's FSDP2 does not run in fp16",
        lambda _, sharding_backend, precision: not sharding_backend or precision != "fp16",
    ),
    Limit("FSDP always overlaps", lambda _, zero, dp_overlap: dp_overlap or zero < 2),
    Limit(
        "an offloaded optimizer needs zero=1",
        lambda _, offload, zero: zero == 1 or "optimizer" not in offload,
    ),
    Limit(
        "experts are sharded over all their ranks",
        lambda problem, shard_group: not (shard_group and problem.model.experts),
    ),
    *attention.LIMITS,
    Limit(
        "recomputing moe_act needs expert_kernel=grouped",
        lambda _, expert_kernel, recompute_modules: (
            expert_kernel == "grouped" or "moe_act" not in recomputed_modules(recompute_modules)
        ),
    ),
    Limit(
        "offloaded activations cannot also be recomputed",
        lambda _, offload, recompute: recompute == "none" or "activations" not in offload,
    ),
    Limit(
        "only recompute=full takes a share of the layers",
        lambda _, recompute, recompute_share: recompute == "full" or recompute_share == 1,
    ),
    Limit(
        "recompute=full takes one count of layers for all chunks, and a shorter chunk has them all",
        _has_one_recomputed_count,
    ),
    Limit("norms are always fused", lambda _, fused_norm: fused_norm),
    Limit(
        "Muon runs on the device, under zero=0 or 1, without a shard group",
        lambda _, offload, zero, shard_group, optimizer: (
            optimizer == "adamw" or (zero <= 1 and not shard_group and "optimizer" not in offload)
        ),
    ),
    Limit(
        "the rank that orthogonalises a matrix also holds its state, so that needs zero=1",
        lambda _, zero, balanced_muon: zero == 1 or not balanced_muon,
    ),
    Limit(
        "a profile without framework.usual.balanced_muon leaves Muon's layout to Megatron",
        lambda problem, balanced_muon: names_muon_layout(problem) or not balanced_muon,
    ),
    Limit(
        NEEDS_DISTRIBUTED_OPTIMIZER,
        lambda _, sharding_backend, zero, optimizer_state_dtype: (
            optimizer_state_dtype == "fp32" or (zero >= 1 and not sharding_backend)
        ),
    ),
    Limit(
        NEEDS_DISTRIBUTED_OPTIMIZER,
        lambda _, sharding_backend, zero, precision_aware_optimizer: (
            not precision_aware_optimizer or (zero >= 1 and not sharding_backend)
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
    Limit(
        "weights stay in FP8 only with the optimizer on the device, and not under torch's FSDP2",
        lambda _, sharding_backend, offload, fp8_param_gather: (
            not fp8_param_gather or not (sharding_backend or "optimizer" in offload)
        ),
    ),
    Limit(
        "overlapping the experts' traffic needs a precision other than fp32, "
        "and a vpp above 1 in a pipeline",
        lambda _, pp, vpp, precision, moe_overlap: (
            not moe_overlap or (precision != "fp32" and (pp == 1 or vpp > 1))
        ),
    ),
    Limit(
        "a hybrid has no schedule that overlaps the experts' traffic",
        lambda problem, moe_overlap: not (moe_overlap and problem.model.layer_pattern),
    ),
    Limit(
        "it cannot go with recomputing moe, nor with recompute=full in a model with dropout or "
        "with several depths of MTP",
        lambda problem, recompute_modules, recompute, moe_overlap: (
            not moe_overlap or _can_overlap_recompute(problem, recompute, recompute_modules)
        ),
    ),
    Limit(
        "graphs of layers cannot go with recompute=full or with offloaded activations",
        lambda _, offload, recompute, cuda_graphs: (
            not cuda_graphs or (recompute != "full" and "activations" not in offload)
        ),
    ),
    Limit(
        "under FSDP, graphs of layers cannot go with moe_overlap",
        lambda _, zero, moe_overlap, cuda_graphs: not (cuda_graphs and moe_overlap and zero >= 2),
    ),
    Limit(
        "a graph cannot recompute a module that has dropout",
        lambda problem, recompute_modules, recompute, cuda_graphs: (
            not (
                problem.model.dropout
                and needs_no_dropout(recompute, recompute_modules, False, cuda_graphs)
            )
        ),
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
