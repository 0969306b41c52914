"""A lossy choice is the part of a recipe that changes what is learned, which the gate judges.

Only a problem knows whether a plug-in's technique is lossy. Without one, it is taken to be.
"""

from dataclasses import replace

from autotune.schema.problem import Problem
from autotune.schema.recipe import LEARNING_FIELDS, SIMPLEST, Optimizer, Recipe

FULL_PRECISION_OPTIMIZERS: dict[Optimizer, Optimizer] = {
    "adamw8bit": "adamw",
    "galore8bit": "galore",
}


def lossy_technique(recipe: Recipe, problem: Problem | None = None) -> str | None:
    """Return the name of the recipe's technique if it changes what is learned, and else None."""
    name = recipe.technique
    if name is None or problem is None:
        return name
    return name if problem.technique(name).lossy else None


def lossy_settings(recipe: Recipe, problem: Problem | None = None) -> list[str]:
    """Return the settings that change what is learned, as typed, with a lossy technique."""
    technique = lossy_technique(recipe, problem)
    return [f"technique={technique}", *recipe.lossy_choices] if technique else recipe.lossy_choices


def choice_of(recipe: Recipe, problem: Problem | None = None) -> Recipe:
    """Return the recipe without its layout, leaving only what decides what it learns."""
    learning = {field: getattr(recipe, field) for field in LEARNING_FIELDS}
    choice = replace(SIMPLEST, technique=lossy_technique(recipe, problem), **learning)
    return choice if choice.master_weights else replace(choice, grad_dtype=recipe.grad_dtype)


def choice_label(recipe: Recipe, problem: Problem | None = None) -> str:
    """Return the short name of the recipe's lossy choice, such as "adamw8bit fp8-rowwise"."""
    _micro_batch, _, label = choice_of(recipe, problem).label.partition(" ")
    return label


def reference_of(recipe: Recipe) -> Recipe:
    """Return the fp32 recipe that the gate compares this one with.

    It keeps GaLore or Muon. They need a learning rate of their own, so AdamW would not compare.
    """
    optimizer = FULL_PRECISION_OPTIMIZERS.get(recipe.optimizer, recipe.optimizer)
    return replace(SIMPLEST, optimizer=optimizer)


def needs_the_gate(recipe: Recipe, problem: Problem | None = None) -> bool:
    """Return whether the recipe must pass the gate before its first trial.

    16 bits with master weights are standard training, and GaLore and Muon are their own reference.
    """
    if recipe.optimizer in FULL_PRECISION_OPTIMIZERS:
        return True
    return bool(lossy_settings(replace(recipe, optimizer="adamw"), problem))


def without_collectives(recipe: Recipe) -> Recipe:
    """Return what one device runs for each rank that it plays in a gate run of ZeRO++."""
    if recipe.collective_dtype is None:
        return recipe
    return replace(recipe, collective_dtype=None, shard_group=None)
