"""Run noise is how much log(step time) varies from one run of a recipe to the next."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

from autotune.schema.result import CONFIDENCE

MAX_DRIFT_RATIO = 1e4  # without a cap, runs that agree exactly would make a singular covariance


class RunNoise:
    """The noise gives margins: the half-widths of confidence intervals, in log(step time)."""

    margin_alone: float
    """The margin of one run, with the drift that it shares with the rest of its round."""
    margin_interleaved: float
    """The margin of one run without that drift, which does not change who leads in a round."""
    drift_ratio: float
    """The variance of the drift, over that of the rest of the noise."""

    def __init__(
        self,
        step_times_s: Sequence[Mapping[int, float]],
        within_runs: float,
        *,
        assumes_drift: bool,
    ) -> None:
        """Estimate the noise from a mapping for each recipe, which has its runs by their round.

        `within_runs` is the noise between the steps of a run. It stands in if none ran twice.
        With `assumes_drift`, each round is given an effect even if the runs show none.
        """
        self.margin_alone = self.margin_interleaved = _margin(within_runs**2, math.inf)
        self.drift_ratio = 0
        repeated = [runs for runs in step_times_s if len(runs) > 1]
        if not repeated:
            return
        logs = [np.log(list(runs.values())) for runs in repeated]
        residuals = [runs - runs.mean() for runs in logs]
        degrees = sum(len(runs) - 1 for runs in residuals)
        variance = float(sum(runs @ runs for runs in residuals)) / degrees
        self.margin_alone = self.margin_interleaved = _margin(variance, degrees)

        rest, drift_degrees = _remove_drift(np.concatenate(residuals), repeated)
        if degrees == drift_degrees:
            return
        rest_variance = float(rest @ rest) / (degrees - drift_degrees)
        shows_drift = rest_variance < variance
        if shows_drift or assumes_drift:
            self.margin_interleaved = _margin(rest_variance, degrees - drift_degrees)
        if shows_drift:
            self.drift_ratio = variance / max(rest_variance, variance / MAX_DRIFT_RATIO) - 1


def widened_for_luck(interval: tuple[float, float], chosen_among: int) -> tuple[float, float]:
    """Return the interval of a speed that was picked as the best of so many, all within the noise.

    The best of several tends to be a lucky one. So the chance that the truth is below the interval
    is divided among them (Bonferroni's correction), which moves the lower end down.
    """
    low, high = interval
    tail = (1 - CONFIDENCE) / 2
    widening = float(ndtri(tail / chosen_among) / ndtri(tail))
    margin = math.log(high / low) / 2
    return low * math.exp((1 - widening) * margin), high


def _remove_drift(
    residuals: np.ndarray, step_times_s: Sequence[Mapping[int, float]]
) -> tuple[np.ndarray, int]:
    """Fit an effect for each round. Return what is left, and the degrees of freedom that took."""
    rounds = sorted({round_ for runs in step_times_s for round_ in runs})
    in_round = [np.equal.outer(list(runs), rounds) for runs in step_times_s]
    # The residuals are from each recipe's own mean, so the indicators must be too.
    design = np.concatenate([block - block.mean(axis=0) for block in in_round])
    effects, _, rank, _ = np.linalg.lstsq(design, residuals, rcond=1e-9)
    return residuals - design @ effects, int(rank)


def _margin(variance: float, degrees: float) -> float:
    """Return the margin of one run, by Student's t with so many degrees of freedom."""
    return math.sqrt(variance) * float(stdtrit(degrees, 0.5 + CONFIDENCE / 2))
