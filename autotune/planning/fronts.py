"""Find the front of each layout: the settings that no others beat in both time and memory."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property

import numpy as np

from autotune.planning.ranking import Estimator, Ranking
from autotune.planning.variants import Variants, varied
from autotune.priors.columns import Indices, Recipes
from autotune.priors.uncertainty import SAFE
from autotune.schema.recipe import DECLARATIONS, IMPLIED_FIELDS, RECIPE_FIELDS, SIMPLEST, Choice
from autotune.search.choices import Choices
from autotune.search.space import LAYOUT_FIELDS

POINTS_SEARCHED = 6
SETTINGS = tuple(field for field in RECIPE_FIELDS if field not in LAYOUT_FIELDS)


class FrontSearch:
    """Varies recipes within their axes, and keeps every estimate that it makes."""

    def __init__(self, choices: Choices, estimator: Estimator) -> None:
        self._choices = choices
        self._estimator = estimator
        self._estimated: list[Ranking] = []
        # The same groups of recipes come up at every step, and their rules are slow to ask.
        self._tried: dict[tuple[Choice, ...], list[Choice]] = {}

    def estimated(self, recipes: Recipes) -> Ranking:
        """Return the recipes with their estimates."""
        problem = self._choices.problem
        recipes = recipes.take(recipes.distinct(RECIPE_FIELDS)[0]).without_unused_values()
        ranking = Ranking(problem, recipes, self._estimator(problem, recipes), (), self._estimator)
        self._estimated.append(ranking)
        return ranking

    def everything(self) -> Ranking:
        """Return all the recipes that were estimated, each once."""
        first, *others = self._estimated
        ranking = first.joined(others)
        rows, _ = ranking.recipes.distinct(RECIPE_FIELDS)
        # Of recipes with the same figures, a ranking prefers the first.
        return ranking.take(rows[np.argsort(_unusual_settings(ranking)[rows], kind="stable")])

    def legal(self, recipes: Recipes) -> Recipes:
        """Return the recipes, with another value for each setting that their layout rules out."""
        return self._varied(recipes, checked=SETTINGS, opened=()).recipes

    def fronts(self, ranking: Ranking) -> Ranking:
        """Return the fronts of these recipes' layouts, found by changing a setting at a time."""
        # A small gain must not rule out a faster precision, so what could do so has its own front.
        apart = [*LAYOUT_FIELDS, *self._choices.reads("precision")]
        for fields in self.steps:
            ranking = ranking.take(on_fronts(ranking, apart, POINTS_SEARCHED))
            variants = self._varied(ranking.recipes, checked=fields, opened=fields)
            if variants.changes.any():
                changed = variants.recipes.take(np.flatnonzero(variants.changes))
                ranking = ranking.joined([self.estimated(changed)])
        return ranking

    @cached_property
    def steps(self) -> list[list[str]]:
        """The open settings in groups. A setting changes with those that depend on it."""
        leader_of = {implied: field for field, implied in IMPLIED_FIELDS.items()}
        steps: dict[str, list[str]] = {}
        for field in filter(self._choices.is_open, SETTINGS):
            leader = DECLARATIONS[field].refines or field
            steps.setdefault(leader_of.get(leader, leader), []).append(field)
        return list(steps.values())

    def _varied(
        self, recipes: Recipes, *, checked: Collection[str], opened: Collection[str]
    ) -> Variants:
        def options(field: str, own: Choice, earlier: Mapping[str, Choice]) -> list[Choice]:
            key = (field, *earlier.values())
            if key not in self._tried:
                self._tried[key] = self._choices.tried(field, self._choices.legal(field, earlier))
            tried = self._tried[key]
            values = sorted(tried, key=lambda value: value != own)
            return values if field in opened else values[:1]

        return varied(recipes, checked, self._choices.reads, options)


def on_fronts(ranking: Ranking, apart: Sequence[str], most_points: int) -> Indices:
    """Return the rows on the front of each mix of these fields.

    A long front is thinned out. It keeps its ends, and its fastest recipe that safely fits.
    """
    estimates = ranking.estimates
    _, mix_of_row = ranking.recipes.distinct(apart)
    # The chance of fitting also counts, since it knows of the host's memory.
    burden = estimates.memory_use - estimates.fit_probability
    order = np.lexsort((_unusual_settings(ranking), burden, estimates.step_time_s, mix_of_row))
    rows = []
    for fastest_first in np.split(order, np.flatnonzero(np.diff(mix_of_row[order])) + 1):
        least_so_far = np.minimum.accumulate(burden[fastest_first])
        _, firsts = np.unique(-least_so_far, return_index=True)
        front = fastest_first[firsts]
        if len(front) > most_points:
            spread = np.arange(most_points) * (len(front) - 1) // (most_points - 1)
            first_to_fit = np.argmax(estimates.fit_probability[front] >= SAFE)
            front = front[sorted({*spread, first_to_fit})]
        rows.append(front)
    return np.concatenate(rows)


def _unusual_settings(ranking: Ranking) -> Indices:
    """Return how many of each recipe's settings are not the framework's default."""
    usual = SIMPLEST.values | dict(ranking.problem.framework.usual)
    counts = np.zeros(len(ranking.recipes), np.intp)
    for field in SETTINGS:
        counts += ~ranking.recipes.have(field, usual[field])
    return counts
