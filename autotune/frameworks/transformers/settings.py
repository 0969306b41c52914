"""Translate the Trainer's settings into a recipe. A setting without a field is a switch."""

from collections.abc import Mapping

from autotune.frameworks.deepspeed.quantisation import collective_dtype_of
from autotune.frameworks.transformers.attention import kernel_of
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.offload import PARAMETERS_ONLY, normal_offload
from autotune.schema.recipe import EXTRA_PREFIX, Choice, Recipe
from autotune.schema.reports import Settings, Setup, ShardingLibrary

SWITCHES = (
    "attn_implementation",
    "use_liger_kernel",
    "padding_free",
    "packing",
    "group_by_length",
    "optim",
    "dataloader_num_workers",
    "sync_each_batch",
)
# The switch that decides each of these recipe fields.
SWITCH_BY_FIELD = {
    "attention_kernel": "attn_implementation",
    "fused_norm": "use_liger_kernel",
    "optimizer": "optim",
}
# Each of these switches is another name for the recipe field, where a command can edit that.
SWITCHES_THAT_ARE_FIELDS = ("sync_each_batch",)
FUSED_ADAMW, UNFUSED_ADAMW = "adamw_torch_fused", "adamw_torch"


def switches_of(settings: Settings, recipe: Recipe | None = None) -> dict[str, Choice]:
    """Return each switch's value in the recipe if it has one, and else in the settings."""
    return {name: getattr(settings, name) for name in SWITCHES} | dict(
        recipe.extra if recipe else ()
    )


def implied_fields(switches: Mapping[str, Choice]) -> dict[str, Choice]:
    """Return the recipe fields that follow from the switches."""
    fields: dict[str, Choice] = {
        "attention_kernel": "math" if switches["attn_implementation"] == "eager" else "flash",
        "fused_norm": bool(switches["use_liger_kernel"]),
        "optimizer": _optimizer(str(switches["optim"])),
    }
    if switches["use_liger_kernel"]:
        fields["fused_loss"] = True
    return fields


def recipe_fields(setup: Setup) -> dict[str, Choice]:
    """Return the recipe fields that the Trainer's settings stand for."""
    settings = setup.settings
    assert settings is not None, "only for the Trainer"
    return {
        "tp": settings.tp,
        "cp": settings.cp,
        "micro_batch": settings.micro_batch,
        "offload": _offload(settings),
        "zero": settings.zero,
        "recompute": "full" if settings.checkpointing else "none",
        "fused_loss": settings.chunked_loss,
        "precision": settings.precision,
        "master_weights": has_master_weights(setup, settings.library),
        "compile": settings.compile,
        **implied_fields(switches_of(settings)),
    }


def library_fields(settings: Settings) -> dict[str, Choice]:
    """Return the recipe fields that say how the Trainer's libraries work, where they apply."""
    fields: dict[str, Choice] = {"expert_kernel": settings.expert_kernel}
    if settings.in_place_loss:
        fields["loss_kernel"] = "in_place"
    if settings.library == "none":
        return fields
    fields |= {"sharding_backend": settings.library, "sharded_loading": settings.sharded_loading}
    if settings.library != "deepspeed":
        return fields | {"sync_each_batch": settings.sync_each_batch}
    if settings.has_fp32_gradients:
        fields["grad_dtype"] = "fp32"
    return fields | {"dp_overlap": settings.dp_overlap}


def named_fields(settings: Settings) -> dict[str, Choice]:
    """Return the attention kernel and the quantisation, if the settings name them.

    A recipe has them only where our rules allow, since a command may run what those refuse.
    Otherwise it has what `recipe_fields` gives.
    """
    fields: dict[str, Choice] = {}
    kernel = kernel_of(settings.attn_implementation)
    # Files do not show the dtype in which a script loads its model, and so may suggest fp32.
    if kernel in NAMED_KERNELS and settings.precision != "fp32":
        fields["attention_kernel"] = kernel
    if collective_dtype := collective_dtype_of(settings.zero, settings.deepspeed_sizes):
        fields["collective_dtype"] = collective_dtype
    return fields


def named_fields_in_force(settings: Settings, recipe: Recipe) -> dict[str, Choice]:
    """Return what the settings have in place of the kernel and quantisation that a recipe names."""
    fields: dict[str, Choice] = {}
    if recipe.attention_kernel in NAMED_KERNELS:
        fields["attention_kernel"] = kernel_of(settings.attn_implementation)
    if recipe.collective_dtype:
        fields["collective_dtype"] = collective_dtype_of(settings.zero, settings.deepspeed_sizes)
    return fields


def has_master_weights(setup: Setup, library: ShardingLibrary) -> bool:
    """Return whether the optimizer would step fp32 weights, under this sharding library."""
    settings = setup.settings
    assert settings is not None, "only for the Trainer"
    # Adapters are too small for their dtype to matter to speed or memory.
    if settings.has_fp32_weights or setup.adapter != "none":
        return True
    # DeepSpeed keeps its own fp32 copy, and Accelerate makes one for FSDP if precision is mixed.
    return library == "deepspeed" or (library != "none" and settings.is_mixed)


def values_in_force(setup: Setup) -> dict[str, Choice]:
    """Return the fields and the switches, under the names that `Recipe.values` has."""
    assert setup.settings is not None, "only for the Trainer"
    switches = {EXTRA_PREFIX + name: value for name, value in switches_of(setup.settings).items()}
    return recipe_fields(setup) | switches


def changes_training(name: str, value: Choice) -> bool:
    """Return whether changing a switch to this value changes what is learned."""
    if name == "optim":
        return value not in (FUSED_ADAMW, UNFUSED_ADAMW)
    return name in ("packing", "group_by_length")


def _optimizer(name: str) -> str:
    suffix = "8bit" if "8bit" in name or "4bit" in name else ""
    if "galore" in name:
        return f"galore{suffix}"
    return "muon" if "muon" in name else f"adamw{suffix}"


def _offload(settings: Settings) -> str:
    parts = ["activations"] if settings.offloads_activations else []
    if settings.offloads_parameters and settings.zero == 3:
        parts.append("parameters" if settings.offloads_optimizer else PARAMETERS_ONLY)
    elif settings.offloads_optimizer and settings.zero:
        parts.append("optimizer")
    return normal_offload("+".join(parts) or "none")
