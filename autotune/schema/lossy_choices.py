"""A lossy choice is the part of a recipe that changes what is learned, which the gate judges."""

from dataclasses import replace

from autotune.schema.recipe import LEARNING_FIELDS, SIMPLEST, Optimizer, Recipe

FULL_PRECISION_OPTIMIZERS: dict[Optimizer, Optimizer] = {
    "adamw8bit": "adamw",
    "galore8bit": "galore",
}


def choice_of(recipe: Recipe) -> Recipe:
    """Return the recipe without its layout, leaving only what decides what it learns."""
    choice = replace(SIMPLEST, **{field: getattr(recipe, field) for field in LEARNING_FIELDS})
    return choice if choice.master_weights else replace(choice, grad_dtype=recipe.grad_dtype)


def choice_label(recipe: Recipe) -> str:
    """Return the short name of the recipe's lossy choice, such as "adamw8bit fp8-rowwise"."""
    _micro_batch, _, label = choice_of(recipe).label.partition(" ")
    return label


def reference_of(recipe: Recipe) -> Recipe:
    """Return the fp32 recipe that the gate compares this one with.

    It keeps GaLore or Muon. They need a learning rate of their own, so AdamW would not compare.
    """
    optimizer = FULL_PRECISION_OPTIMIZERS.get(recipe.optimizer, recipe.optimizer)
    return replace(SIMPLEST, optimizer=optimizer)


def needs_the_gate(recipe: Recipe) -> bool:
    """Return whether the recipe must pass the gate before its first trial.

    16 bits with master weights are standard training, and GaLore and Muon are their own reference.
    """
    if recipe.optimizer in FULL_PRECISION_OPTIMIZERS:
        return True
    return bool(replace(recipe, optimizer="adamw").lossy_choices)
