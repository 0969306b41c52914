"""Search the knobs of a user's command, such as its dispatcher, on its promising recipes alone.

In every recipe they would multiply the space by a thousand.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from autotune.planning.ranking import Ranking
from autotune.planning.variants import variants_of
from autotune.priors.uncertainty import SAFE
from autotune.schema.framework import Framework
from autotune.schema.recipe import (
    RECIPE_FIELDS,
    SETTLED_BY_TRIAL,
    SIMPLEST,
    Axes,
    Choice,
    Recipe,
    as_typed,
    in_order,
)

KNOBS = (
    *("expert_tp", "offload_share", "dp_overlap", "recompute_modules", "fp8_param_gather"),
    *("precision_aware_optimizer", *SETTLED_BY_TRIAL),
)
RECIPES_WITH_TWINS = 500  # the fastest that may fit, and as many that are safe


def deferred_knobs(framework: Framework, axes: Axes, baseline: Recipe) -> Axes:
    """Return the values that every recipe gets of each knob that is `auto`.

    They are the command's own, and off, since a knob that is on may rule out a layout. With them
    come those that another axis needs, as 16-bit moments need the precision-aware optimizer.
    """
    deferred: Axes = {}
    for field in KNOBS:
        # Named modules would take the place of a recompute mode that the user has stated.
        would_overrule = field == "recompute_modules" and axes["recompute"] is not None
        if axes[field] is None and not would_overrule:
            own = getattr(baseline, field)
            off = own if field == "dp_overlap" else getattr(SIMPLEST, field)
            deferred[field] = in_order({off, own, *_needed_values(framework, axes, field)})
    return deferred


def _needed_values(framework: Framework, axes: Axes, field: str) -> Iterator[Choice]:
    for switch, needs in framework.needs.items():
        asked = axes[switch]
        if asked is None or any(value != getattr(SIMPLEST, switch) for value in asked):
            yield from needs.get(field, ())


def with_twins(ranking: Ranking, knobs: Collection[str], min_fit_probability: float) -> Ranking:
    """Return the ranking with its leading recipes at every value of the knobs that need a trial.

    They are added whatever the prior expects of them. No recipe is in the result twice.
    """
    bars = (min_fit_probability, max(min_fit_probability, SAFE))
    leading = np.concatenate([ranking.fastest_first(bar)[:RECIPES_WITH_TWINS] for bar in bars])
    recipes = ranking.recipes.take(np.unique(leading))
    unknown = [field for field in knobs if field in SETTLED_BY_TRIAL]
    if unknown and len(recipes):
        twins = variants_of(ranking.problem, recipes, unknown, for_trials=False).recipes
        ranking = ranking.joined([ranking.with_recipes(ranking.problem, twins)])
    firsts, _ = ranking.recipes.distinct(RECIPE_FIELDS)
    # Nobody asked for the values of `deferred_knobs`, so it is no news that one was left out.
    unasked = tuple(f"Left out: recipe.{field}=" for field in knobs)
    notes = tuple(note for note in ranking.notes if not note.startswith(unasked))
    return replace(ranking.take(np.sort(firsts)), notes=notes)


def unproven_gain_notes(
    ranking: Ranking, baseline: Recipe | None, min_fit_probability: float
) -> list[str]:
    """Return a note if the best recipe was chosen with a knob whose gain only a trial can show."""
    recipes, before = ranking.recipes, baseline or SIMPLEST
    searched = [field for field in SETTLED_BY_TRIAL if len(recipes.values_of(field)) > 1]
    if not searched:
        return []
    best = ranking.best(max(min_fit_probability, SAFE)) or ranking.best(min_fit_probability)
    if best is None:
        return []
    chosen = [
        f"{field}={as_typed(getattr(best, field))}"
        for field in searched
        if getattr(best, field) not in (getattr(SIMPLEST, field), getattr(before, field))
    ]
    if not chosen:
        return []
    return [
        f"The gain from {' and '.join(chosen)} is assumed, and may be a loss on your cluster. "
        "Only a trial shows which: `autotune sweep -- COMMAND` tries each way."
    ]
