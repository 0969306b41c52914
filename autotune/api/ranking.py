"""Every legal recipe with its price."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.priors.predict import Prices, price
from autotune.priors.uncertainty import BORDERLINE
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes
from autotune.search.space import legal_space

Pricing = Callable[[Problem, Recipes], Prices]

WHEN_MEMORY_IS_SHORT = ("fused_loss", "optimizer_in_backward")  # are searched beside offload, unless they are stated


@dataclass(frozen=True)
class Ranking:
    problem: Problem
    recipes: Recipes
    prices: Prices
    notes: tuple[str, ...] = ()
    pricing: Pricing = price  # what gave the prices

    def fastest_first(self, min_fit_probability: float) -> Indices:
        """The rows that are likely enough to fit. Of two as fast, the leaner comes first."""
        rows = np.flatnonzero(self.prices.fit_probability >= min_fit_probability)
        return rows[np.lexsort((self.prices.fullness[rows], self.prices.step_time_s[rows].round(9)))]


def rank(
    problem: Problem, axes: Axes, min_fit_probability: float, *, for_trials: bool = False, pricing: Pricing = price
) -> Ranking:
    """`offload=auto` is a last resort. It is searched only if nothing fits without it, and for trials, fits safely."""
    attempts = [axes]
    if axes["offload"] is None:
        opened = {field: None for field in WHEN_MEMORY_IS_SHORT if axes[field] == ()}
        attempts = [axes | {"offload": ("none",)}, axes | opened]
    enough = max(min_fit_probability, BORDERLINE[1]) if for_trials and min_fit_probability else min_fit_probability
    for attempt in attempts:
        space = legal_space(problem, attempt, for_trials=for_trials)
        ranking = Ranking(problem, space.recipes, pricing(problem, space.recipes), space.notes, pricing)
        if np.any(ranking.prices.fit_probability >= enough):
            break
    return ranking
