"""A hypothesis says which one hidden cause misleads the prior, if any does, and how strongly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autotune.priors.causes import CAUSES, MEMORY_SCENARIOS, TIME_SCENARIOS, Cause, Scenario
from autotune.search.regression import Array


class Hypothesis(NamedTuple):
    """This is a cause at one factor. With no cause, the prior has only its usual small errors."""

    cause: Cause | None
    factor: float
    chance: float
    """Its chance before any trial."""


HYPOTHESES = [
    Hypothesis(None, 1, 1 - sum(cause.chance for cause in CAUSES)),
    *(
        Hypothesis(cause, factor, cause.chance / len(cause.factors))
        for cause in CAUSES
        for factor in cause.factors
    ),
]
LOG_CHANCES = np.log([hypothesis.chance for hypothesis in HYPOTHESES])


def is_of(cause: Cause | None) -> Array:
    """Return whether each hypothesis is one of this cause's."""
    return np.array([hypothesis.cause is cause for hypothesis in HYPOTHESES])


BY_CAUSE = np.array([is_of(cause) for cause in (None, *CAUSES)])


def of_likeliest_cause(chances: Array) -> Array:
    """Return each hypothesis's chance, given that the likeliest cause is the true one."""
    kept: Array = chances * BY_CAUSE[np.argmax(BY_CAUSE @ chances)]
    return kept / float(kept.sum())


def loading_of(cause: Cause | None, factor: float, scenarios: Sequence[Scenario]) -> Array:
    """Return a weight for each scenario, with which their effects add up to this cause's.

    A coefficient's effect is taken to be linear between one scenario and the next, and beyond.
    """
    loading = np.zeros(len(scenarios), np.float32)
    columns = [column for column, scenario in enumerate(scenarios) if scenario.cause is cause]
    if cause is None or not columns:
        return loading
    if not cause.is_coefficient:
        loading[columns] = 1
        return loading
    lower = 1.0  # where the effect is 0
    for place, column in enumerate(columns):
        upper = scenarios[column].factor
        if factor <= upper or column == columns[-1]:
            loading[column] = (factor - lower) / (upper - lower)
            if place:
                loading[columns[place - 1]] = 1 - loading[column]
            break
        lower = upper
    return loading


def _loadings(scenarios: Sequence[Scenario]) -> Array:
    columns = [loading_of(cause, factor, scenarios) for cause, factor, _ in HYPOTHESES]
    return np.stack(columns, axis=1)


TIME_LOADINGS = _loadings(TIME_SCENARIOS)
MEMORY_LOADINGS = _loadings(MEMORY_SCENARIOS)
