"""Describe how earlier runs have changed an estimate."""

from dataclasses import dataclass

from autotune.priors.columns import Column
from autotune.priors.predict import PriorEstimates


@dataclass(frozen=True, kw_only=True)
class CorrectedEstimates(PriorEstimates):
    """These are the prior's estimates after `search.history` has corrected them."""

    speed_error: Column
    """The standard deviation of log(measured / predicted) that is left."""
    runs: Column
    """The number of runs that corrected them."""


@dataclass(frozen=True)
class Correction:
    """A correction says how many runs stand behind one estimate, and what error is left."""

    runs: int
    speed_error: float


def correction_of(estimates: PriorEstimates, row: int) -> Correction | None:
    """Return the correction of one row, or None if the estimates are the prior's own."""
    if not isinstance(estimates, CorrectedEstimates):
        return None
    return Correction(int(estimates.runs[row]), float(estimates.speed_error[row]))
