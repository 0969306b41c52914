"""These flags say how Megatron deals out a model and its state to the ranks."""

from autotune.frameworks.megatron.experts import expert_flags
from autotune.frameworks.megatron.hybrid import PATTERN, written_pattern
from autotune.frameworks.megatron.keys import (
    FLAGS,
    LAYOUT,
    MUON_LAYOUT,
    SHARDING_STRATEGIES,
    VIRTUAL_STAGES,
    Flags,
)
from autotune.frameworks.megatron.limits import names_muon_layout, needs_whole_sequences
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

# As in the built-in trainer, one learning rate serves Muon and AdamW.
MUON_FLAGS: Flags = {"optimizer": "muon", "muon-extra-scale-factor": 0.2}
COPIED_FIELDS = ("micro_batch", "tp", "sequence_parallel", "tp_overlap", "cp", "pp")


def uses_fsdp(recipe: Recipe) -> bool:
    """Return whether the recipe needs Megatron's FSDP or torch's."""
    return recipe.zero >= 2


def layout_flags(problem: Problem, recipe: Recipe) -> Flags:
    """Return the flags of the parallelism."""
    model = problem.model
    values: Flags = {FLAGS[field]: getattr(recipe, field) for field in COPIED_FIELDS}
    if recipe.cp > 1 and needs_whole_sequences(model):
        values["cp-comm-type"] = "a2a"
    values |= _stages(problem, recipe)
    if model.experts:
        values |= expert_flags(recipe)
    return values


def _stages(problem: Problem, recipe: Recipe) -> Flags:
    model, chunks = problem.model, problem.chunks(recipe)
    if model.layer_pattern:
        return {PATTERN: written_pattern(model, chunks)}
    if len({len(chunk) for chunk in chunks}) == 1:
        return {VIRTUAL_STAGES: recipe.vpp} if recipe.vpp > 1 else {}
    layers = [f"t*{len(chunk)}" if chunk else "" for chunk in chunks]
    return {LAYOUT: f"E{'|'.join(layers)}{'m' * model.mtp_layers}L"}


def sharding_flags(problem: Problem, recipe: Recipe) -> Flags:
    """Return the flags of the optimizer and of data parallelism."""
    values: Flags = {
        **(MUON_FLAGS if recipe.optimizer == "muon" else {"optimizer": "adam"}),
        "overlap-grad-reduce": recipe.dp_overlap,
        "init-model-with-meta-device": uses_fsdp(recipe) and recipe.sharded_loading,
    }
    if recipe.sharding_backend == "fsdp2":
        return values | {
            "use-torch-fsdp2": True,
            "torch-fsdp2-no-reshard-after-forward": recipe.zero == 2,
            "no-gradient-accumulation-fusion": True,
        }
    values["use-distributed-optimizer"] = recipe.zero > 0
    values["overlap-param-gather"] = recipe.zero > 0 and recipe.dp_overlap
    has_layout = recipe.optimizer == "muon" and recipe.zero == 1 and names_muon_layout(problem)
    if has_layout and not recipe.balanced_muon:
        # This deals out the matrices in turn. The default, padded, deals them by their cost.
        values[MUON_LAYOUT] = "compact"
    if recipe.shard_group:
        copies = problem.dp(recipe) * recipe.cp // recipe.shard_group
        values["num-distributed-optimizer-instances"] = copies
    if uses_fsdp(recipe):
        values |= {
            "use-megatron-fsdp": True,
            "data-parallel-sharding-strategy": SHARDING_STRATEGIES[recipe.zero],
            "megatron-fsdp-main-grads-dtype": recipe.grad_dtype,
            "no-gradient-accumulation-fusion": True,
            "ckpt-format": "fsdp_dtensor",
        }
    return values
