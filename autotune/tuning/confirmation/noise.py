"""How much log(step time) varies from one run of a recipe to the next, as the halves of confidence intervals."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from autotune.schema.result import CONFIDENCE, Finalist


class RunNoise:
    def __init__(self, step_times_s: Sequence[Sequence[float]], within_runs: float) -> None:
        """One row a finalist, with its runs in order. `within_runs` stands in if none ran twice."""
        residuals = [np.log(runs) - np.log(runs).mean() for runs in step_times_s]
        degrees = sum(len(runs) - 1 for runs in residuals)
        self._alone = (
            _margin(_squares(residuals) / degrees, degrees)
            if degrees
            else _margin(within_runs**2, math.inf)
        )
        self._side_by_side = self._alone
        rounds = len(residuals[0])
        if degrees > rounds - 1 and all(len(runs) == rounds for runs in residuals):
            # What slows a whole round does not change who leads in it.
            drift, degrees = np.mean(residuals, axis=0), degrees - (rounds - 1)
            self._side_by_side = _margin(
                _squares([runs - drift for runs in residuals]) / degrees, degrees
            )

    def of_figure(self, finalist: Finalist) -> float:
        return self._alone / math.sqrt(_runs(finalist))

    def of_lead(self, one: Finalist, other: Finalist, *, side_by_side: bool) -> float:
        margin = self._side_by_side if side_by_side else self._alone
        return margin * math.sqrt(1 / _runs(one) + 1 / _runs(other))


def _runs(finalist: Finalist) -> int:
    return max(1, len(finalist.repeats))


def _squares(residuals: Sequence[np.ndarray]) -> float:
    return float(sum(runs @ runs for runs in residuals))


def _margin(variance: float, degrees: float) -> float:
    return math.sqrt(variance) * float(stdtrit(degrees, 0.5 + CONFIDENCE / 2))
