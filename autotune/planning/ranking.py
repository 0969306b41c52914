"""Put recipes in order by their estimates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.priors.columns import Column, Indices, Recipes
from autotune.priors.predict import PriorEstimates, estimate_recipes
from autotune.priors.uncertainty import SAFE
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Choice, Recipe, fields_that
from autotune.schema.request import SearchSettings

Estimator = Callable[[Problem, Recipes], PriorEstimates]
"""A function that estimates many recipes at once: the prior, or the prior with a history."""

PARALLEL_SIZES = ("tp", "cp", "pp", "ep")
BESIDE_PIPELINE_DETAILS = tuple(
    field
    for field in fields_that(lambda declared: declared.refines != "pp")
    if field != "pp_schedule"
)


@dataclass(frozen=True)
class Ranking:
    """Recipes and their estimates, row for row."""

    problem: Problem
    recipes: Recipes
    estimates: PriorEstimates
    notes: tuple[str, ...] = ()
    estimator: Estimator = estimate_recipes

    def with_recipes(self, problem: Problem, recipes: Recipes) -> "Ranking":
        """Return a ranking of other recipes, by the same estimator."""
        return Ranking(problem, recipes, self.estimator(problem, recipes), (), self.estimator)

    def with_rows_of(self, other: "Ranking", rows: Indices) -> "Ranking":
        """Return this ranking with these rows of another added."""
        if not len(rows):
            return self
        return self.joined([other.take(rows)])

    def take(self, rows: Indices) -> "Ranking":
        """Return a ranking of these rows."""
        columns = {name: column[rows] for name, column in self._columns().items()}
        estimates = replace(self.estimates, **columns)
        return replace(self, recipes=self.recipes.take(rows), estimates=estimates)

    def joined(self, others: Sequence["Ranking"]) -> "Ranking":
        """Return this ranking with all the rows of the others added."""
        parts = [self, *others]
        columns = {
            name: np.concatenate([getattr(part.estimates, name) for part in parts])
            for name in self._columns()
        }
        recipes = Recipes.joined([part.recipes for part in parts])
        return replace(self, recipes=recipes, estimates=replace(self.estimates, **columns))

    def _columns(self) -> dict[str, Column]:
        figures = vars(self.estimates).items()
        return {name: column for name, column in figures if isinstance(column, np.ndarray)}

    def probability_to_recommend(self, search: SearchSettings) -> float:
        """Return how likely to fit the recommended recipe must be.

        It must be safe, unless no recipe is, or the user has said what risk to take.
        """
        if search.min_fit_probability is None and len(self._fitting(SAFE)):
            return SAFE
        return search.likely_to_fit

    def fastest_first(self, min_fit_probability: float) -> Indices:
        """Return the rows that are likely enough to fit. Less memory breaks a tie in speed."""
        rows = self._fitting(min_fit_probability)
        step_time_s = self.estimates.step_time_s[rows].round(9)
        return rows[np.lexsort((self.estimates.memory_use[rows], step_time_s))]

    def varied(self, rows: Indices, count: int) -> Indices:
        """Return so many of these rows, in their order, with as few near copies as can be.

        The first row of each way to divide the devices comes before any second one.
        """
        ordered = self.recipes.take(rows)
        places: list[int] = []
        for fields in (PARALLEL_SIZES, BESIDE_PIPELINE_DETAILS, RECIPE_FIELDS):
            firsts, _ = ordered.distinct(fields)
            places += np.setdiff1d(firsts, places)[: count - len(places)].tolist()
            if len(places) == count:
                break
        return rows[sorted(places)]

    def pareto_front(self, min_fit_probability: float) -> Indices:
        """Return the rows that should fit and need less memory than every faster one."""
        rows = self.fastest_first(min_fit_probability)
        least_bytes = np.minimum.accumulate(self.estimates.reserved_bytes[rows])
        return rows[np.diff(least_bytes, prepend=np.inf) < 0]

    def best(self, min_fit_probability: float) -> Recipe | None:
        """Return the fastest recipe that is likely enough to fit, if there is one."""
        rows = self._fitting(min_fit_probability)
        if not len(rows):
            return None
        return self.recipes[rows[np.argmin(self.estimates.step_time_s[rows])]]

    def _fitting(self, min_fit_probability: float) -> Indices:
        return np.flatnonzero(self.estimates.fit_probability >= min_fit_probability)


def offloads_optimizer(offload: Choice) -> bool:
    """Return whether a value of `recipe.offload` moves the optimizer to the host."""
    return "optimizer" in offloaded(str(offload))
