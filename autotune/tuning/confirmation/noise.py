"""Run noise is how much log(step time) varies from one run of a recipe to the next."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from autotune.schema.result import CONFIDENCE, Finalist


class RunNoise:
    """The noise gives margins: the half-widths of confidence intervals, in log(step time)."""

    def __init__(self, step_times_s: Sequence[Sequence[float]], within_runs: float) -> None:
        """Estimate the noise from a row for each finalist, which has its runs in order.

        `within_runs` is the noise between the steps of a run. It stands in if none ran twice.
        """
        residuals = [np.log(runs) - np.log(runs).mean() for runs in step_times_s]
        degrees = sum(len(runs) - 1 for runs in residuals)
        if degrees:
            self._margin_alone = _pooled_margin(residuals, degrees)
        else:
            self._margin_alone = _margin(within_runs**2, math.inf)

        self._margin_interleaved = self._margin_alone
        rounds = len(residuals[0])
        if degrees > rounds - 1 and all(len(runs) == rounds for runs in residuals):
            # What slows a whole round does not change who leads in it.
            drift = np.mean(residuals, axis=0)
            without_drift = [runs - drift for runs in residuals]
            self._margin_interleaved = _pooled_margin(without_drift, degrees - (rounds - 1))

    def margin_of_figure(self, finalist: Finalist) -> float:
        """Return the margin of one finalist's step time."""
        return self._margin_alone / math.sqrt(_runs(finalist))

    def margin_of_lead(self, one: Finalist, other: Finalist, *, interleaved: bool) -> float:
        """Return the margin of one's lead over the other. It is free of drift if `interleaved`."""
        margin = self._margin_interleaved if interleaved else self._margin_alone
        return margin * math.sqrt(1 / _runs(one) + 1 / _runs(other))


def _runs(finalist: Finalist) -> int:
    """Return the number of runs that the finalist's figures are the mean of."""
    return max(1, len(finalist.repeats))


def _pooled_margin(residuals: Sequence[np.ndarray], degrees: int) -> float:
    sum_of_squares = float(sum(runs @ runs for runs in residuals))
    return _margin(sum_of_squares / degrees, degrees)


def _margin(variance: float, degrees: float) -> float:
    """Return the margin of one run, by Student's t with so many degrees of freedom."""
    return math.sqrt(variance) * float(stdtrit(degrees, 0.5 + CONFIDENCE / 2))
