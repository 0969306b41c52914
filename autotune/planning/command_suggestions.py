"""Predict the gain from each setting of the Trainer that would change the user's training."""

from collections.abc import Iterator

import numpy as np

from autotune.frameworks.transformers.keys import TOOLS
from autotune.planning.lossy import SMALLEST_GAIN
from autotune.planning.switches import prior_with_switches, with_implied_fields
from autotune.priors.columns import Recipes
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, Choice, Recipe, as_typed
from autotune.schema.reports import Setup
from autotune.schema.tuned import Suggestion

PAGED_8_BIT_ADAMW = "paged_adamw_8bit"


def lossy_suggestions(
    problem: Problem, setup: Setup, recipes: Recipes, best: Recipe, best_peak_bytes: int
) -> tuple[Suggestion, ...]:
    """Return the settings that should beat the winner of these recipes, the largest gain first.

    Each is tried on every recipe that has the winner's switches, since it may let another fit.
    """
    if setup.settings is None:
        return ()
    alike = [recipe for recipe in recipes if recipe.extra == best.extra]
    prior = prior_with_switches(problem, setup, Recipes.of(alike))
    # The winner's measured peak shows how far the prior's are off.
    unexplained_bytes = best_peak_bytes - prior.peak_bytes[alike.index(best)]
    capacity_bytes = problem.cluster.memory_bytes - unexplained_bytes

    def best_speed(changes: dict[str, Choice]) -> float:
        assert setup.settings is not None
        changed = (Recipe.of(recipe.values | changes) for recipe in alike)
        estimates = prior_with_switches(
            problem, setup, with_implied_fields(problem, setup.settings, changed)
        )
        return float(np.max(estimates.speed[estimates.peak_bytes <= capacity_bytes], initial=0))

    unchanged = max(best_speed({}), float(prior.speed[alike.index(best)]))
    suggestions = []
    for name, own, value in _lossy_changes(problem, setup, best):
        gain = best_speed({name: value}) / unchanged - 1
        if gain >= SMALLEST_GAIN and len(recipes.rows_with({name: value})) == 0:
            suggestions.append(
                Suggestion(setting=f"recipe.{name}={as_typed(own, value)}", gain=gain)
            )
    return tuple(sorted(suggestions, key=lambda suggestion: -suggestion.gain))


def _lossy_changes(
    problem: Problem, setup: Setup, best: Recipe
) -> Iterator[tuple[str, Choice, Choice]]:
    """Yield each field or switch that the tool has, with the user's value and the lossy one."""
    settings = setup.settings
    assert settings is not None
    generates = "generation_batch_size" in setup.hyperparameters
    if problem.job.padded and not generates:
        can_pack = "packing" in setup.arguments or setup.tool not in ("trl", "transformers")
        if can_pack and "packing" in TOOLS[setup.tool].keys:
            yield f"{EXTRA_PREFIX}packing", False, True
        if not (settings.group_by_length or settings.padding_free):
            yield f"{EXTRA_PREFIX}group_by_length", False, True
    if settings.optim and best.optimizer == "adamw" and setup.gpus:
        yield f"{EXTRA_PREFIX}optim", settings.optim, PAGED_8_BIT_ADAMW
    if best.precision == "fp32" and "bf16" in problem.cluster.formats:
        yield "precision", "fp32", "bf16"
