"""Name recipes and settings as the user's framework does."""

from collections.abc import Mapping
from typing import Any

from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe, as_typed


def recipe_in_words(problem: Problem, recipe: Recipe) -> str:
    """Return the recipe's name for a reader, in a fine-tuning tool's keys if one is used."""
    return problem.label(recipe)


def settings_in_words(problem: Problem, settings: Mapping[str, Any]) -> str:
    """Return settings such as `job.seq_len` and `recipe.recompute`, in the same keys."""
    return " ".join(f"{key}={as_typed(value)}" for key, value in settings.items())
