"""Features turn settings into numbers, through which one trial informs other candidates."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeGuard

import numpy as np

from autotune.priors.columns import Grid
from autotune.schema.recipe import Choice, in_order
from autotune.search.regression import Array

MAX_FEATURES_PER_SIZE = 8
# The prior knows nothing of a user's own switch, so all of its effect is left to learn.
USER_SWITCH_SCALE = 5

Feature = Callable[[Choice], float]
"""A function from a field's value to a number from 0 to 1."""


class Features:
    """The features encode the fields in which some grids' rows differ.

    A category is one-hot. A size has one feature for each doubling, so that near sizes share most
    of theirs. Each feature runs from -0.5 to 0.5.
    """

    def __init__(self, grids: Sequence[Grid]) -> None:
        self._features: list[tuple[str, Feature]] = []
        for field in grids[0].fields:
            values = {value for grid in grids for value in grid.values_of(field)}
            self._features += [(field, feature) for feature in _features_for(values)]

    def of(self, grid: Grid) -> Array:
        """Return a matrix with the grid's rows, and a column for each feature."""
        # A feature is defined only on the values in use: a logarithm cannot take a leftover 0.
        grid = grid.without_unused_values()
        matrix = np.empty((len(grid), len(self._features)), np.float32, order="F")
        for column, (field, feature) in enumerate(self._features):
            scale = USER_SWITCH_SCALE if field in grid.extra_fields else 1
            matrix[:, column] = (grid.map(field, feature) - 0.5) * scale
        return matrix


def _features_for(values: set[Choice]) -> list[Feature]:
    """Return the features that tell one field's values apart."""
    if len(values) == 1:
        return []
    sizes = [value for value in values if _is_size(value)]
    if len(sizes) == len(values):
        return _ramps_over(sizes)
    categories = in_order(values)
    if len(categories) == 2:  # one feature tells two values apart
        categories = categories[1:]
    return [partial(_equals, category) for category in categories]


def _is_size(value: Choice) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and value > 0


def _ramps_over(sizes: list[float]) -> list[Feature]:
    """Return ramps that rise one after another, from the smallest size to the largest."""
    low = math.log2(min(sizes))
    doublings = math.log2(max(sizes)) - low
    at_least = min(len(sizes) - 1, 2)
    count = min(MAX_FEATURES_PER_SIZE, max(math.ceil(doublings), at_least))
    width = doublings / count
    return [partial(_ramp, low + index * width, width) for index in range(count)]


def _ramp(start: float, width: float, size: Choice) -> float:
    """Return 0 where log2(size) is below `start`, rising to 1 over `width`."""
    assert isinstance(size, int | float)
    return min(1.0, max(0.0, (math.log2(size) - start) / width))


def _equals(category: Choice, value: Choice) -> float:
    return float(category == value)
