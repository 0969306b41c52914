"""The choices that candidates can have in common, as numbers: what one trial says about another goes through these."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from autotune.priors.columns import Grid
from autotune.schema.recipe import Choice, in_order
from autotune.search.regression import Array

MOST_STEPS = 8  # along one parameter
UNPRICED = 5  # the weight of a switch of the user's: all of its effect is left to learn, not just the prior's error

Trait = Callable[[Choice], float]


class Features:
    """Each spans 1, around 0. A size has one for each doubling, so near sizes share most of theirs."""

    def __init__(self, grids: Sequence[Grid]) -> None:
        self._traits = [
            (field, trait)
            for field in grids[0].fields
            for trait in _traits_of(set().union(*(grid.values_of(field) for grid in grids)))
        ]

    def of(self, grid: Grid) -> Array:
        # A trait is defined only on values that some row has: a logarithmic one cannot take a leftover 0 or null.
        grid = grid.without_unused_values()
        matrix = np.empty((len(grid), len(self._traits)), np.float32, order="F")
        for column, (field, trait) in enumerate(self._traits):
            matrix[:, column] = (grid.map(field, trait) - 0.5) * (
                UNPRICED if field in grid.extra_fields else 1
            )
        return matrix


def _traits_of(values: set[Choice]) -> Iterator[Trait]:
    if len(values) == 1:
        return
    sizes = [
        value
        for value in values
        if isinstance(value, int | float) and not isinstance(value, bool) and value > 0
    ]
    if len(sizes) == len(values):
        low, high = math.log2(min(sizes)), math.log2(max(sizes))
        steps = min(MOST_STEPS, max(math.ceil(high - low), min(len(sizes) - 1, 2)))
        width = (high - low) / steps
        yield from (partial(_way_up, low + step * width, width) for step in range(steps))
    else:
        ordered = in_order(values)
        yield from (
            partial(_is, value) for value in (ordered[1:] if len(ordered) == 2 else ordered)
        )


def _way_up(start: float, width: float, size: Choice) -> float:
    assert isinstance(size, int | float)
    return min(1.0, max(0.0, (math.log2(size) - start) / width))


def _is(value: Choice, other: Choice) -> float:
    return float(value == other)
