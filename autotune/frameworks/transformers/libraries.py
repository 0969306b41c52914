"""Say which library shards a run in the Trainer."""

from typing import get_args

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, ShardingBackend


def library_of(problem: Problem, sharding_backend: str | None) -> str:
    """Return the library that a recipe names, or else the profile's, or else the Trainer's own."""
    library = sharding_backend or problem.framework.sharding
    return library if library in get_args(ShardingBackend) else "fsdp2"


def is_deepspeed(problem: Problem, sharding_backend: str | None) -> bool:
    """Return whether DeepSpeed runs the training, as it does even at stage 0."""
    return library_of(problem, sharding_backend) == "deepspeed"


def uses_fsdp(problem: Problem, recipe: Recipe) -> bool:
    """Return whether FSDP1 or FSDP2 wraps the model."""
    return recipe.zero > 0 and not is_deepspeed(problem, recipe.sharding_backend)
