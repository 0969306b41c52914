"""A technique with its own optimizer runs only in some layouts, which it need not list itself."""

from autotune.schema.recipe import Choice
from autotune.schema.technique import Cost, Technique

Needs = dict[str, tuple[Choice, ...]]

# It steps one whole decoder's parameters on the device, as FSDP holds them. ZeRO-1 would need it to
# shard its own state, and the other fields choose among the built-in optimizers.
WITH_OWN_OPTIMIZER: Needs = {
    "tp": (1,),
    "pp": (1,),
    "ep": (1,),
    "offload": ("none", "activations"),
    "zero": (0, 2, 3),
    "optimizer": ("adamw",),
    "optimizer_in_backward": (False,),
    "optimizer_state_dtype": ("fp32",),
    "precision_aware_optimizer": (False,),
}
# Each rank changes its own whole copy of the weights between passes, and nothing is saved.
WITHOUT_BACKWARD: Needs = WITH_OWN_OPTIMIZER | {
    "cp": (1,),
    "offload": ("none",),
    "zero": (0,),
    "recompute": ("none",),
    "recompute_modules": (None,),
    "precision": ("fp32", "bf16", "fp16"),
    "compile": (False,),
}


def needs_of(technique: Technique, cost: Cost) -> Needs:
    """Return the values that a technique allows for other recipe fields, stated or implied."""
    needs: Needs = {}
    if not cost.has_backward:
        needs |= WITHOUT_BACKWARD
    elif type(technique).optimizer is not Technique.optimizer:
        needs |= WITH_OWN_OPTIMIZER
    for field, values in technique.needs.items():
        needs[field] = tuple(value for value in values if value in needs.get(field, values))
    return needs
