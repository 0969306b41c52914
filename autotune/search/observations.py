"""What runs have shown, and how that is read as residuals of the step time and of memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Indices
from autotune.search.errors import Errors, memory_errors, time_errors
from autotune.search.features import Encoded, Features
from autotune.search.hypotheses import MEMORY_LOADINGS, TIME_LOADINGS
from autotune.search.prior import Prior
from autotune.search.regression import Array

RUN_NOISE = 0.01  # the least by which two runs of one recipe differ


@dataclass(frozen=True, kw_only=True)
class Observation:
    """An observation is what one trial showed of a candidate. What it did not show is None."""

    row: int
    speed: float | None = None
    noise: float = RUN_NOISE  # the standard deviation of log(speed)
    peak_bytes: float | None = None
    fitted: bool | None = None
    untimed: bool = False  # it finished, but with a time that is only predicted
    probe: bool = False  # it showed only that the candidate fits, which is still untried


class Reading(NamedTuple):
    """A reading is what one run showed of one residual."""

    residual: float | None
    noise: float = 0
    fitted: bool | None = None
    overflows_at: float = 0
    """The residual at which the recipe would no longer fit."""
    is_earlier: bool = False
    """Whether the run was not one of this sweep's."""

    @property
    def is_blank(self) -> bool:
        """Whether the run showed nothing of this residual."""
        return self.residual is None and self.fitted is None


def time_reading(prior: Prior, seen: Observation) -> Reading:
    """Return what the run showed of its step time."""
    residual = float(np.log(prior.speed[seen.row] / seen.speed)) if seen.speed else None
    return Reading(residual, seen.noise)


def memory_reading(prior: Prior, seen: Observation) -> Reading:
    """Return what the run showed of its memory."""
    residual = None
    if seen.peak_bytes:
        residual = float(np.log(seen.peak_bytes / prior.peak_bytes[seen.row]))
    memory_use = prior.fullness[seen.row]
    return Reading(residual, fitted=seen.fitted, overflows_at=-float(np.log(memory_use)))


@dataclass(frozen=True)
class ObservedRuns:
    """These are some runs, each of which is of one row of the prior."""

    prior: Prior
    observations: Sequence[Observation]


class Quantity(NamedTuple):
    """This is how the residuals of one figure are modelled and read."""

    errors: Callable[[Prior, Encoded], Errors]
    reading: Callable[[Prior, Observation], Reading]
    loadings: Array

    def of_earlier(self, runs: ObservedRuns, features: Features) -> tuple[Errors, list[Reading]]:
        """Return the errors of the recipes of earlier runs, and what the runs showed of them."""
        rows, readings = self.read(runs)
        prior = runs.prior.take(rows)
        earlier = [reading._replace(is_earlier=True) for reading in readings]
        return self.errors(prior, features.of(prior.grid)), earlier

    def read(self, runs: ObservedRuns) -> tuple[Indices, list[Reading]]:
        """Return the rows of the runs that showed anything of this figure, and what they showed."""
        rows, readings = [], []
        for seen in runs.observations:
            reading = self.reading(runs.prior, seen)
            if not reading.is_blank:
                rows.append(seen.row)
                readings.append(reading)
        return np.array(rows, np.intp), readings


TIME = Quantity(time_errors, time_reading, TIME_LOADINGS)
MEMORY = Quantity(memory_errors, memory_reading, MEMORY_LOADINGS)
