"""Every legal recipe on the axes."""

from dataclasses import dataclass, replace
from typing import Any

from autotune.rules.recipes import RULES
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Recipe


@dataclass(frozen=True)
class Space:
    recipes: tuple[Recipe, ...]
    notes: tuple[str, ...]  # one for each value that was asked for and is in no legal recipe


def legal_space(problem: Problem, axes: Axes) -> Space:
    """Grow the recipes field by field, so that an illegal one is never built. Raises BadInput if there is none."""
    recipes, notes = [Recipe()], []
    for field, rule in RULES.items():
        asked = axes[field]
        options = [(recipe, rule(problem, recipe)) for recipe in recipes]
        recipes = [
            _with(recipe, **{field: value})
            for recipe, legal in options
            for value in legal.values
            if asked is None or value in asked
        ]
        reached = {getattr(recipe, field) for recipe in recipes}
        # Of the rule's verdicts on the recipes so far, the most lenient is the one worth quoting.
        widest = max((legal for _, legal in options), key=lambda legal: len(legal.values))
        if not recipes:
            raise BadInput(widest.refusal(field, *(asked or ["auto"])))
        # With tp=1 alone, nobody needs telling that sequence parallelism was not tried.
        if unreached := [value for value in asked or () if value not in reached and value is not True]:
            notes.append(f"Left out: {widest.refusal(field, *unreached)}")
    return Space(_without_twins(problem, recipes), tuple(notes))


def _with(recipe: Recipe, **fields: Any) -> Recipe:
    return replace(recipe, **fields)


def _without_twins(problem: Problem, recipes: list[Recipe]) -> tuple[Recipe, ...]:
    """One data-parallel rank has nothing to shard, so its ZeRO stages are all the same trial."""
    lowest_zero = min(recipe.zero for recipe in recipes)
    return tuple(recipe for recipe in recipes if problem.dp(recipe) > 1 or recipe.zero == lowest_zero)
