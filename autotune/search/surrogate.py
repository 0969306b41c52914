"""The surrogate model is the prior, corrected by all that has been measured."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.priors.uncertainty import SAFE, chance_above_zero, chance_of_fitting
from autotune.search.features import Features
from autotune.search.prior import Prior
from autotune.search.regression import Array, Coefficients
from autotune.search.residuals import MemoryResiduals, Observation, SpeedResiduals

# After an OOM, a candidate that is predicted to need as much keeps this share of its chance.
CHANCE_KEPT_AFTER_OOM = 0.1


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A forecast says what each candidate is expected to do.

    The errors are standard deviations of logarithms.
    """

    speed: Array
    speed_error: Array
    peak_bytes: Array
    limit_bytes: Array
    memory_error: Array
    fit_probability: Array

    def chance_of_headroom(self, headroom: float) -> Array:
        """Return each candidate's chance to fit, and to leave this share of the memory free."""
        if not headroom:
            return self.fit_probability
        allowed_bytes = (1 - headroom) * self.limit_bytes
        stays_below = chance_of_fitting(self.peak_bytes, allowed_bytes, self.memory_error)
        chance: Array = np.minimum(self.fit_probability, stays_below)
        return chance


@dataclass(frozen=True, kw_only=True)
class WarmStart:
    """A warm start is what a surrogate takes over from earlier runs."""

    features: Features
    speed_weights: Coefficients
    memory_weights: Coefficients
    observations: Sequence[Observation]  # earlier runs of the candidates themselves


class Surrogate:
    """A surrogate models every candidate's speed and memory, and learns the prior's errors."""

    def __init__(self, prior: Prior, warm_start: WarmStart | None = None) -> None:
        self.prior = prior
        features = warm_start.features if warm_start else Features([prior.grid])
        setting_features = features.of(prior.grid)
        self._speed = SpeedResiduals(prior, setting_features)
        self._memory = MemoryResiduals(prior, setting_features)
        self._start = warm_start or WarmStart(
            features=features,
            speed_weights=Coefficients.unknown(self._speed.features.shape[1]),
            memory_weights=Coefficients.unknown(self._memory.features.shape[1]),
            observations=(),
        )
        self._speed.remember(self._start.speed_weights, self._start.observations)

    def forecast(
        self, observations: Sequence[Observation] = (), running: Sequence[int] = ()
    ) -> Forecast:
        """Return the forecast, given the finished trials and the rows that are still running."""
        start = self._start
        speed_weights = self._speed.learn(start.speed_weights, observations)
        speed_weights = self._speed.assume_expected(speed_weights, running)
        log_speed, speed_variances = self._speed.predict(speed_weights, observations)
        speed_variances *= self._speed.variance_inflation(start.speed_weights, observations)

        known = [*start.observations, *observations]
        memory_weights = self._memory.learn(start.memory_weights, observations)
        peak_residuals, use_residuals, memory_variances = self._memory.predict(
            memory_weights, known
        )
        memory_error = np.sqrt(memory_variances)
        return Forecast(
            speed=np.exp(log_speed),
            speed_error=np.sqrt(speed_variances),
            peak_bytes=self.prior.peak_bytes * np.exp(peak_residuals),
            limit_bytes=self.prior.limit_bytes,
            memory_error=memory_error,
            fit_probability=self._fit_probability(use_residuals, memory_error, known, running),
        )

    def _fit_probability(
        self,
        use_residuals: Array,
        memory_error: Array,
        observations: Sequence[Observation],
        running: Sequence[int],
    ) -> Array:
        memory_use = self.prior.fullness
        chances: Array = chance_above_zero(-np.log(memory_use) - use_residuals, memory_error)
        chances *= self.prior.offload_fit_probability
        too_much = self._least_use_that_overflowed(observations)
        chances[memory_use >= too_much] *= CHANCE_KEPT_AFTER_OOM
        chances[[trial.row for trial in observations if trial.fitted is False]] = 0

        # A risky trial's result is worth waiting for, before the same risk is taken again.
        risky_uses = [memory_use[row] for row in running if chances[row] < SAFE]
        if risky_uses:
            same_risk = memory_use >= min(risky_uses)
            same_risk[list(running)] = False
            chances[same_risk] *= CHANCE_KEPT_AFTER_OOM
        return chances

    def _least_use_that_overflowed(self, observations: Sequence[Observation]) -> float:
        """Return the least predicted memory use of a candidate that ran out of memory.

        Where a candidate with more has fitted, the prior's order is wrong, and is not used.
        """
        memory_use = self.prior.fullness
        fitted = [memory_use[trial.row] for trial in observations if trial.fitted]
        overflowed = [memory_use[trial.row] for trial in observations if trial.fitted is False]
        most_that_fitted = max(fitted, default=0)
        return float(min((use for use in overflowed if use >= most_that_fitted), default=np.inf))
