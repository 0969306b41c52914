"""Rank a space that is too large to list, by bounding what each of its layouts could reach.

A layout's other settings trade step time against memory along a front. The search has four steps:

1. Find the fronts of a sample of layouts. The better ones lend their settings to the others.
2. Estimate every layout with the fastest and the smallest settings of its nearest lender. Those
   bound its step time and its memory, and the layouts that cannot fit and lead are dropped.
3. Estimate those that are left with more borrowed settings, and drop more of them.
4. Find the fronts of the rest.

The bounds are the prior's own figures with a margin. They are not proofs.
"""

import math
from dataclasses import replace

import numpy as np

from autotune.planning.fronts import FrontSearch, on_fronts
from autotune.planning.ranking import Estimator, Ranking
from autotune.priors.columns import Column, Indices, Recipes
from autotune.priors.uncertainty import SAFE
from autotune.schema.recipe import SIZE_FIELDS
from autotune.schema.units import rounded
from autotune.search.space import LAYOUT_FIELDS, Space, Unlisted

# Finding a front takes a step for each open setting. So with more of those, fewer are found.
STEPS_FOR_THE_SAMPLE = 1200
STEPS_FOR_THE_BEST = 1800
LENDING_SHARE = 0.25
MOST_LAYOUTS_LOOKED_AT_AGAIN = 3000
POINTS_BORROWED = 4  # of a front, from its fastest to its smallest
MARGIN = 1.15  # by which a layout's own settings may beat the borrowed ones, in time or in memory
# Other settings are legal under another schedule, or with a size of 1. So those count as so many
# more doublings apart.
OTHER_RULES_APART = 2


def pruned(space: Space, unlisted: Unlisted, estimator: Estimator) -> Ranking:
    """Return a ranking of the recipes that the search estimates, among which are the best."""
    search = FrontSearch(unlisted.choices, estimator)
    steps = max(1, len(search.steps))
    sample = _in_some_layouts(space.recipes, STEPS_FOR_THE_SAMPLE // steps)
    lenders = _Lenders(search.fronts(search.estimated(sample)))

    bounded = search.estimated(search.legal(lenders.with_ends(unlisted.layouts)))
    near = bounded.recipes.take(_within_reach(bounded, MOST_LAYOUTS_LOOKED_AT_AGAIN))
    layouts = near.take(near.distinct(LAYOUT_FIELDS)[0]).with_only(LAYOUT_FIELDS)
    borrowed = search.estimated(search.legal(lenders.with_fronts(layouts)))
    search.fronts(borrowed.take(_within_reach(borrowed, STEPS_FOR_THE_BEST // steps)))

    ranking = search.everything()
    note = (
        f"The axes give about {rounded(unlisted.count)} recipes, too many to list. The count that "
        f"follows is of those estimated: a few for each of {len(unlisted.layouts):,} layouts, and "
        "more for each that could come near the best."
    )
    return replace(ranking, notes=(*space.notes, note))


def _in_some_layouts(sample: Recipes, count: int) -> Recipes:
    """Return those of the sampled recipes that have one of so many random layouts."""
    examples, layout_of_row = sample.distinct(LAYOUT_FIELDS)
    chosen = np.random.default_rng(0).permutation(len(examples))[:count]
    return sample.take(np.flatnonzero(np.isin(layout_of_row, chosen)))


class _Lenders:
    """The better of the sampled layouts, since what suits a slow one may not suit the best."""

    def __init__(self, sampled: Ranking) -> None:
        examples, layout_of_row = sampled.recipes.distinct(LAYOUT_FIELDS)
        best_first = np.argsort(_least_by_layout(_promise_s(sampled), layout_of_row))
        lenders = best_first[: math.ceil(LENDING_SHARE * len(examples))]
        self._layouts = sampled.recipes.take(examples[lenders])
        self._ranking = sampled
        self._lenders, self._layout_of_row = lenders, layout_of_row

    def with_ends(self, layouts: Recipes) -> Recipes:
        """Return each layout with the fastest and the smallest settings of its nearest lender."""
        points = on_fronts(self._ranking, LAYOUT_FIELDS, 2)
        return self._lent(layouts, points, self._is_nearest(layouts, points))

    def with_fronts(self, layouts: Recipes) -> Recipes:
        """Return each layout with settings along the fronts of its nearest lender and the best."""
        points = on_fronts(self._ranking, LAYOUT_FIELDS, POINTS_BORROWED)
        is_the_bests = self._layout_of_row[points] == self._lenders[0]
        return self._lent(layouts, points, self._is_nearest(layouts, points) | is_the_bests)

    def _is_nearest(self, layouts: Recipes, points: Indices) -> Column:
        """Return a table of whether each point is of each layout's nearest lender."""
        nearest = self._lenders[_nearest(layouts, self._layouts)]
        return nearest[:, np.newaxis] == self._layout_of_row[points]

    def _lent(self, layouts: Recipes, points: Indices, borrows: Column) -> Recipes:
        rows, places = np.nonzero(borrows)
        return self._ranking.recipes.take(points[places]).with_fields_of(layouts.take(rows))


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


def _within_reach(borrowed: Ranking, count: int) -> Indices:
    """Return the rows of so many layouts that their own settings could bring near the best.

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
    return np.flatnonzero(np.isin(layout_of_row, order[:count]))


def _promise_s(ranking: Ranking) -> Column:
    """Return roughly each recipe's step time, once it has given up speed for missing memory."""
    shortage = np.maximum(1, ranking.estimates.memory_use * MARGIN)
    return ranking.estimates.step_time_s * np.sqrt(shortage)


def _least_by_layout(figures: Column, layout_of_row: Indices) -> Column:
    least = np.full(layout_of_row.max() + 1, np.inf)
    np.minimum.at(least, layout_of_row, figures)
    return least
