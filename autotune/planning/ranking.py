"""Every legal recipe with its price."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.priors.predict import PriorEstimates, estimate_recipes
from autotune.priors.uncertainty import BORDERLINE
from autotune.rules.recipes import RULES
from autotune.schema.errors import BadInput
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Recipe, fields_that, offloaded
from autotune.search.space import legal_space

Pricing = Callable[[Problem, Recipes], PriorEstimates]

WHEN_MEMORY_IS_SHORT = fields_that(lambda declared: declared.searched_when_memory_is_short)


@dataclass(frozen=True)
class Ranking:
    problem: Problem
    recipes: Recipes
    estimates: PriorEstimates
    notes: tuple[str, ...] = ()
    pricing: Pricing = estimate_recipes  # what gave the prices

    def fastest_first(self, min_fit_probability: float) -> Indices:
        """The rows that are likely enough to fit. Of two as fast, the leaner comes first."""
        rows = np.flatnonzero(self.estimates.fit_probability >= min_fit_probability)
        return rows[
            np.lexsort((self.estimates.fullness[rows], self.estimates.step_time_s[rows].round(9)))
        ]

    def front(self, min_fit_probability: float) -> Indices:
        """Of those rows, each that is leaner than all the faster ones."""
        rows = self.fastest_first(min_fit_probability)
        leanest_bytes = np.minimum.accumulate(self.estimates.reserved_bytes[rows])
        return rows[np.diff(leanest_bytes, prepend=np.inf) < 0]

    def best(self, min_fit_probability: float) -> Recipe | None:
        rows = np.flatnonzero(self.estimates.fit_probability >= min_fit_probability)
        return (
            self.recipes[rows[np.argmin(self.estimates.step_time_s[rows])]] if len(rows) else None
        )


def rank(
    problem: Problem,
    axes: Axes,
    min_fit_probability: float,
    *,
    for_trials: bool = False,
    own_command: bool = False,
    pricing: Pricing = estimate_recipes,
) -> Ranking:
    """`offload=auto` is a last resort. It is searched only if nothing fits without it, and for trials, fits safely."""
    enough = (
        max(min_fit_probability, BORDERLINE[1])
        if for_trials and min_fit_probability
        else min_fit_probability
    )

    def ranked(changes: Axes) -> Ranking:
        space = legal_space(problem, axes | changes, for_trials=for_trials, own_command=own_command)
        return Ranking(
            problem, space.recipes, pricing(problem, space.recipes), space.notes, pricing
        )

    if axes["offload"] is not None:
        return ranked({})
    opened: Axes = {field: None for field in WHEN_MEMORY_IS_SHORT if axes[field] == ()}
    ranking = ranked({"offload": ("none",)})
    if best := ranking.best(enough):
        # The built-in trainer's leaner loss or update may spare it the recompute.
        cramped = (
            problem.framework.built_in
            and opened
            and axes["recompute"] is None
            and best.recompute != "none"
        )
        return ranked({"offload": ("none",), **opened}) if cramped else ranking
    ranking = ranked(opened)
    if not (for_trials or ranking.best(enough) or _steps_on_host(ranking.recipes)):
        # What is pinned keeps the built-in trainer from offloading. A plan prices it all the same, and says so.
        values = tuple(
            each
            for each in RULES["offload"](problem).searched or ()
            if "optimizer" in offloaded(str(each))
        )
        with suppress(BadInput):
            return beyond if (beyond := ranked({"offload": values})).best(enough) else ranking
    return ranking


def _steps_on_host(recipes: Recipes) -> bool:
    return any("optimizer" in offloaded(str(value)) for value in recipes.values_of("offload"))
