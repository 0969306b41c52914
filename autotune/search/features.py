"""Features turn settings into numbers, through which one trial informs other candidates."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from autotune.frameworks.transformers.settings import SWITCHES
from autotune.priors.columns import Grid
from autotune.schema.recipe import (
    DECLARATIONS,
    EXTRA_PREFIX,
    SETTLED_BY_TRIAL,
    SIMPLEST,
    Choice,
    in_order,
)
from autotune.schema.stages import STAGE_FIELDS
from autotune.search.regression import Array

# How much each kind of setting counts, where doubling a size counts as 1.
SWITCH_WEIGHT = 0.6
SOLVED_STAGES_WEIGHT = 0.3  # solved stages are a near twin of even ones, whatever their counts
TRIAL_WEIGHT = 2  # the prior cannot tell whether these knobs gain or lose
TRAINER_SWITCH_WEIGHT = 1.5  # the prior estimates the Trainer's switches only roughly
USER_SWITCH_WEIGHT = 8  # it knows nothing of a switch of the user's own script
# Recipes that differ only in such a switch are near-twins, with nearly the same local errors.
# So it counts for only this share of its weight in the distance between two recipes.
SWITCH_DISTANCE = 0.3


class Encoded(NamedTuple):
    """These are some recipes' settings as numbers, with a row for each recipe."""

    features: Array
    positions: Array
    """The nearer two of these are, the more their recipes have in common."""


class Feature(NamedTuple):
    """A feature is one value of a field, or one doubling of a field that is a size."""

    field: str
    value: Choice = None
    doubling: int | None = None
    """The step from 2^n to 2^(n+1). Near sizes share most of theirs."""


class Features:
    """The features of some grids' rows, in a fixed order.

    A value has the same features whatever else is in the grid, and the simplest recipe has none.
    So what is expected of a recipe does not depend on its rivals.
    """

    def __init__(self, grids: Sequence[Grid], known: Iterable[Feature] = ()) -> None:
        found = list(known)
        for field in dict.fromkeys(field for grid in grids for field in grid.fields):
            values = {v for grid in grids if field in grid.fields for v in grid.values_of(field)}
            found += _features_of_field(field, in_order(values))
        self.all = list(dict.fromkeys(found))
        self._columns_by_field: dict[str, list[int]] = {}
        for column, feature in enumerate(self.all):
            self._columns_by_field.setdefault(feature.field, []).append(column)

    def __len__(self) -> int:
        return len(self.all)

    def of(self, grid: Grid) -> Encoded:
        """Return the settings of the grid's rows, with a column for each feature."""
        matrix = np.zeros((len(grid), len(self)), np.float32, order="F")
        for field, columns in self._columns_by_field.items():
            if field in grid.fields:
                matrix[:, columns] = grid.map(field, partial(self._of_value, field))
        scales = [SWITCH_DISTANCE if _is_switch(feature.field) else 1 for feature in self.all]
        return Encoded(matrix, matrix * np.array(scales, np.float32))

    def _of_value(self, field: str, value: Choice) -> list[float]:
        encoding = _encoded(field, value)
        return [encoding.get(self.all[column], 0) for column in self._columns_by_field[field]]


def _features_of_field(field: str, values: Sequence[Choice]) -> list[Feature]:
    encodings = [_encoded(field, value) for value in values]
    features = [feature for encoding in encodings for feature in encoding]
    if field in DECLARATIONS:
        return features
    # Any other field has no simplest value, so what all its values share is left out.
    return [
        feature
        for feature in features
        if len({encoding.get(feature) for encoding in encodings}) > 1
    ]


def _encoded(field: str, value: Choice) -> dict[Feature, float]:
    """Return the features of one value that are not 0."""
    if field in DECLARATIONS and value == SIMPLEST.values[field]:
        return {}
    if field in STAGE_FIELDS:
        return {Feature(field, True): SOLVED_STAGES_WEIGHT}
    weight = _weight_of(field)
    if not _is_size(field, value):
        # Without a simplest value, each of two values has a feature, and their distance is still 1.
        return {Feature(field, value): weight if field in DECLARATIONS else weight / math.sqrt(2)}
    assert isinstance(value, int | float)
    low, high = sorted((0, math.log2(value)))
    return {
        Feature(field, doubling=step): weight * (min(high, step + 1) - max(low, step))
        for step in range(math.floor(low), math.ceil(high))
    }


def _is_size(field: str, value: Choice) -> bool:
    if field in DECLARATIONS and not (DECLARATIONS[field].positive and SIMPLEST.values[field]):
        return False
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _weight_of(field: str) -> float:
    if field.startswith(EXTRA_PREFIX):
        is_trainers = field.removeprefix(EXTRA_PREFIX) in SWITCHES
        return TRAINER_SWITCH_WEIGHT if is_trainers else USER_SWITCH_WEIGHT
    if field in SETTLED_BY_TRIAL:
        return TRIAL_WEIGHT
    return SWITCH_WEIGHT if _is_switch(field) else 1.0


def _is_switch(field: str) -> bool:
    return field in SETTLED_BY_TRIAL or isinstance(SIMPLEST.values.get(field), bool)
