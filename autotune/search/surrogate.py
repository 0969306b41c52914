"""The prior with all that has been measured: what each candidate is now expected to do."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.priors.uncertainty import BORDERLINE, chance_above_zero, chance_of_fitting
from autotune.search.features import Features
from autotune.search.prior import Prior
from autotune.search.regression import Array, Coefficients
from autotune.search.residuals import MemoryResiduals, Observation, SpeedResiduals

SAFE = BORDERLINE[1]
AFTER_AN_OOM = (
    0.1  # the most that is left of the chance of a candidate that is predicted to need as much
)


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """One element a candidate. The errors are standard deviations of logarithms."""

    speed: Array
    speed_error: Array
    peak_bytes: Array
    limit_bytes: Array
    memory_error: Array
    fit_probability: Array

    def chance_of_headroom(self, headroom: float) -> Array:
        """That it fits, and leaves this share of the memory free."""
        if not headroom:
            return self.fit_probability
        clear = chance_of_fitting(
            self.peak_bytes, (1 - headroom) * self.limit_bytes, self.memory_error
        )
        least: Array = np.minimum(self.fit_probability, clear)
        return least


@dataclass(frozen=True, kw_only=True)
class Experience:
    """What earlier runs taught."""

    traits: Features
    speed: Coefficients
    memory: Coefficients
    recalled: Sequence[Observation] = ()  # of the candidates themselves


class Surrogate:
    def __init__(self, prior: Prior, experience: Experience | None = None) -> None:
        self.prior = prior
        traits = (experience.traits if experience else Features([prior.grid])).of(prior.grid)
        self._speed, self._memory = SpeedResiduals(prior, traits), MemoryResiduals(prior, traits)
        self._speed_weights = (
            experience.speed if experience else Coefficients.unknown(self._speed.features.shape[1])
        )
        self._memory_weights = (
            experience.memory
            if experience
            else Coefficients.unknown(self._memory.features.shape[1])
        )
        self._recalled = experience.recalled if experience else ()
        self._speed.recall(self._speed_weights, self._recalled)

    def forecast(
        self, observations: Sequence[Observation] = (), running: Sequence[int] = ()
    ) -> Forecast:
        prior, all_known = self.prior, [*self._recalled, *observations]
        weights = self._speed.expecting(
            self._speed.learn(self._speed_weights, observations), running
        )
        log_speed, speed_variances = self._speed.predict(weights, observations)
        speed_variances *= self._speed.surprise(self._speed_weights, observations)
        weights = self._memory.learn(self._memory_weights, observations)
        peak_gaps, fullness_gaps, memory_variances = self._memory.predict(weights, all_known)

        memory_error = np.sqrt(memory_variances)
        fits = chance_above_zero(-np.log(prior.fullness) - fullness_gaps, memory_error)
        fits *= prior.offload_fit_probability
        fits[prior.fullness >= self._too_full(all_known)] *= AFTER_AN_OOM
        fits[[each.row for each in all_known if each.fitted is False]] = 0
        if risks := [prior.fullness[row] for row in running if fits[row] < SAFE]:
            # Their answers are worth waiting for, before the same risk is taken again.
            fits[(prior.fullness >= min(risks)) & ~np.isin(np.arange(len(prior)), running)] *= (
                AFTER_AN_OOM
            )
        return Forecast(
            speed=np.exp(log_speed),
            speed_error=np.sqrt(speed_variances),
            peak_bytes=prior.peak_bytes * np.exp(peak_gaps),
            limit_bytes=prior.limit_bytes,
            memory_error=memory_error,
            fit_probability=fits,
        )

    def _too_full(self, observations: Sequence[Observation]) -> float:
        """The least that overflowed. Where a fuller candidate fitted, the prior's order is wrong, and is not used."""
        fullness = self.prior.fullness
        fitted = max((fullness[each.row] for each in observations if each.fitted), default=0)
        overflowed = (fullness[each.row] for each in observations if each.fitted is False)
        return float(min((each for each in overflowed if each >= fitted), default=np.inf))
