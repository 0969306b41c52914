"""Every legal recipe with its price."""

from dataclasses import dataclass

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.priors.predict import Prices, price
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes
from autotune.search.space import legal_space


@dataclass(frozen=True)
class Ranking:
    problem: Problem
    recipes: Recipes
    prices: Prices
    notes: tuple[str, ...] = ()

    def fastest_first(self, min_fit_probability: float) -> Indices:
        """The rows that are likely enough to fit. Of two as fast, the leaner comes first."""
        rows = np.flatnonzero(self.prices.fit_probability >= min_fit_probability)
        return rows[np.lexsort((self.prices.fullness[rows], self.prices.step_time_s[rows].round(9)))]


def rank(problem: Problem, axes: Axes, min_fit_probability: float, *, for_trials: bool = False) -> Ranking:
    """`offload=auto` is a last resort: it is searched only if nothing fits without it."""
    attempts = [axes | {"offload": ("none",)}] if axes["offload"] is None else []
    for attempt in [*attempts, axes]:
        space = legal_space(problem, attempt, for_trials=for_trials)
        ranking = Ranking(problem, space.recipes, price(problem, space.recipes), space.notes)
        if np.any(ranking.prices.fit_probability >= min_fit_probability):
            break
    return ranking
