"""Rank a space that is too large to list, by bounding what each of its layouts could reach.

A layout's other settings trade step time against memory, and its front holds those that no others
beat in both. The search goes in three steps:

1. Find the fronts of a sample of layouts.
2. Estimate every layout with settings borrowed from those fronts. The least step time and the least
   memory among them bound what it can reach.
3. Find the fronts of the layouts that could fit and beat the best so far, and drop the others.

The bounds are the prior's own figures with a margin. They are not proofs.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from autotune.planning.ranking import Estimator, Ranking
from autotune.planning.variants import Variants, varied
from autotune.priors.columns import Column, Indices, Recipes
from autotune.priors.uncertainty import SAFE
from autotune.schema.recipe import (
    DECLARATIONS,
    IMPLIED_FIELDS,
    RECIPE_FIELDS,
    SIMPLEST,
    SIZE_FIELDS,
    Choice,
)
from autotune.schema.units import rounded
from autotune.search.choices import Choices
from autotune.search.space import LAYOUT_FIELDS, Space, Unlisted

SAMPLED_LAYOUTS = 200
LENDERS = 50
MOST_LAYOUTS_SEARCHED = 300
POINTS_BORROWED = 4  # of a front, from its fastest to its smallest
POINTS_SEARCHED = 6
MARGIN = 1.15  # by which a layout's own settings may beat the borrowed ones, in time or in memory
# Other settings are legal under another schedule, or with a size of 1. So those count as so many
# more doublings apart.
OTHER_RULES_APART = 2
SETTINGS = tuple(field for field in RECIPE_FIELDS if field not in LAYOUT_FIELDS)


def pruned(space: Space, unlisted: Unlisted, estimator: Estimator) -> Ranking:
    """Return a ranking of the recipes that the search estimates, among which are the best."""
    search = _Search(unlisted.choices, estimator)
    sampled = search.fronts(search.estimated(_in_some_layouts(space.recipes)))
    borrowed = search.estimated(search.legal(_with_borrowed_settings(unlisted.layouts, sampled)))
    search.fronts(borrowed.take(_within_reach(borrowed)))

    ranking = search.everything()
    note = (
        f"The axes give about {rounded(unlisted.count)} recipes, too many to list. The count that "
        f"follows is of those estimated: a few for each of {len(unlisted.layouts):,} layouts, and "
        "more for each that could come near the best."
    )
    return replace(ranking, notes=(*space.notes, note))


class _Search:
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
        recipes = recipes.without_unused_values()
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
        for fields in self._steps():
            ranking = ranking.take(_on_fronts(ranking, apart, POINTS_SEARCHED))
            variants = self._varied(ranking.recipes, checked=fields, opened=fields)
            if variants.changes.any():
                changed = variants.recipes.take(np.flatnonzero(variants.changes))
                ranking = ranking.joined([self.estimated(changed)])
        return ranking

    def _steps(self) -> list[list[str]]:
        """Return the open settings in groups. A setting changes with those that depend on it."""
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


def _in_some_layouts(sample: Recipes) -> Recipes:
    """Return those of the sampled recipes that have one of a few random layouts."""
    examples, layout_of_row = sample.distinct(LAYOUT_FIELDS)
    chosen = np.random.default_rng(0).permutation(len(examples))[:SAMPLED_LAYOUTS]
    return sample.take(np.flatnonzero(np.isin(layout_of_row, chosen)))


def _on_fronts(ranking: Ranking, apart: Sequence[str], most_points: int) -> Indices:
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


def _with_borrowed_settings(layouts: Recipes, sampled: Ranking) -> Recipes:
    """Return each layout with the settings on the fronts of the best lender and of its nearest.

    Only the better of the sampled layouts lend, since what suits a slow one may not suit the best.
    """
    sampled = sampled.take(_on_fronts(sampled, LAYOUT_FIELDS, POINTS_BORROWED))
    examples, layout_of_point = sampled.recipes.distinct(LAYOUT_FIELDS)
    lenders = np.argsort(_least_by_layout(_promise_s(sampled), layout_of_point))[:LENDERS]
    nearest = lenders[_nearest(layouts, sampled.recipes.take(examples[lenders]))]
    borrows = (nearest[:, np.newaxis] == layout_of_point) | (lenders[0] == layout_of_point)
    own_rows, points = np.nonzero(borrows)
    return sampled.recipes.take(points).with_fields_of(layouts.take(own_rows))


def _nearest(layouts: Recipes, others: Recipes) -> Indices:
    """Return for each layout the row of the nearest other one."""
    both = Recipes.joined([layouts, others])
    distances = np.zeros((len(layouts), len(others)), np.float32)
    for field in LAYOUT_FIELDS:
        own, theirs = np.split(_places(both, field), [len(layouts)])
        distances += np.abs(own[:, np.newaxis] - theirs)
    nearest: Indices = np.argmin(distances, axis=1)
    return nearest


def _places(layouts: Recipes, field: str) -> Column:
    """Return where each layout lies along a field, in doublings of a size."""
    if field in SIZE_FIELDS:
        sizes = layouts.number(field)
        places = np.log2(sizes) - OTHER_RULES_APART * (sizes == 1)
    else:
        _, kinds = layouts.distinct([field])
        places = OTHER_RULES_APART * kinds
    return np.broadcast_to(places, len(layouts)).astype(np.float32)


def _within_reach(borrowed: Ranking) -> Indices:
    """Return the rows of the layouts that their own settings could bring near the best.

    If too many could, the most promising are taken. If few could, the smallest make up the number,
    so that a job that fits nowhere is told the least that it needs.
    """
    estimates = borrowed.estimates
    _, layout_of_row = borrowed.recipes.distinct(LAYOUT_FIELDS)
    best_s = estimates.step_time_s.min(where=estimates.fit_probability >= SAFE, initial=np.inf)
    time_bound_s = _least_by_layout(estimates.step_time_s, layout_of_row) / MARGIN
    memory_bound = _least_by_layout(estimates.memory_use, layout_of_row) / MARGIN
    is_in_reach = (time_bound_s < best_s) & (memory_bound < 1)

    promise_s = _least_by_layout(_promise_s(borrowed), layout_of_row)
    order = np.lexsort((np.where(is_in_reach, promise_s, memory_bound), ~is_in_reach))
    return np.flatnonzero(np.isin(layout_of_row, order[:MOST_LAYOUTS_SEARCHED]))


def _promise_s(ranking: Ranking) -> Column:
    """Return roughly each recipe's step time, once it has given up speed for missing memory."""
    shortage = np.maximum(1, ranking.estimates.memory_use * MARGIN)
    return ranking.estimates.step_time_s * np.sqrt(shortage)


def _least_by_layout(figures: Column, layout_of_row: Indices) -> Column:
    least = np.full(layout_of_row.max() + 1, np.inf)
    np.minimum.at(least, layout_of_row, figures)
    return least
