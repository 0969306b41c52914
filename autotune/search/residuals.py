"""The gap between prior and measurement, log(measured / predicted): one regression for speed and one for memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.priors.time.step import COLLECTIVES, TIME_CATEGORIES
from autotune.priors.uncertainty import STATE_ERROR_SHARE
from autotune.search.prior import Prior
from autotune.search.regression import Array, Coefficients

# How large each part of a gap may be, as a share of the prior's error.
SPEED_LEVEL = 1.5  # common to all candidates
SPEED_CATEGORY = 1.0  # on each category of the step's time
SPEED_TRANSFER = 2.0  # on one that moves data: links vary more than kernels do
SPEED_TRAIT = 0.15
SPEED_TRAIT_ALONE = 0.5  # where the time has no categories
SPEED_OWN = 0.3  # of one candidate alone
SPEED_OWN_TRANSFER = 1.3  # more, for a step that does nothing but move data
MEMORY_LEVEL = 0.5
MEMORY_TRAIT = 0.15
MEMORY_OWN = 0.15
MEMORY_ROOM = 0.15  # in what the device has free, which no measured peak shows

SCALES_WORTH = 4  # trials: once a sweep has had more, they say more about those scales
MOST_SURPRISE = 9

TRANSFERS = (*COLLECTIVES, "dp", "offload")
RUN_NOISE = 0.01  # the least by which two runs of one recipe differ


@dataclass(frozen=True, kw_only=True)
class Observation:
    """None means that the trial says nothing of it."""

    row: int
    speed: float | None = None
    noise: float = RUN_NOISE  # of log(speed)
    peak_bytes: float | None = None
    fitted: bool | None = None
    untimed: bool = False  # it finished, but with a time that is only predicted


class SpeedResiduals:
    def __init__(self, prior: Prior, traits: Array) -> None:
        self._log_speed = np.log(prior.speed)
        shares, is_transfer = prior.time_shares, np.isin(TIME_CATEGORIES, TRANSFERS)
        self._own_variance = (
            SPEED_OWN**2 + SPEED_OWN_TRANSFER**2 * (shares @ is_transfer)
        ) * prior.time_error**2
        parts = [
            np.full((len(prior), 1), SPEED_LEVEL),
            np.where(is_transfer, SPEED_TRANSFER, SPEED_CATEGORY) * shares,
            (SPEED_TRAIT if shares.any() else SPEED_TRAIT_ALONE) * traits,
        ]
        self.features = _scaled(parts, prior.time_error)

    def learn(self, weights: Coefficients, observations: Sequence[Observation]) -> Coefficients:
        rows, gaps, noises = self._readings(observations)
        return weights.given_readings_with_outliers(
            self.features[rows], gaps, self._own_variance[rows] + noises
        )

    def surprise(self, weights: Coefficients, observations: Sequence[Observation]) -> float:
        """By what factor the variances have proved too small. `weights` are from before the observations."""
        rows, gaps, noises = self._readings(observations)
        misfit = weights.misfit(self.features[rows], gaps, self._own_variance[rows] + noises)
        return min(MOST_SURPRISE, max(1, (SCALES_WORTH + misfit) / (SCALES_WORTH + len(rows))))

    def recall(self, weights: Coefficients, observations: Sequence[Observation]) -> None:
        """Keep what earlier runs showed of single rows. `weights` must have learned the rest from them."""
        rows, gaps, noises = self._readings(observations)
        trust = self._own_variance[rows] / (self._own_variance[rows] + noises)
        self._log_speed[rows] += trust * (gaps - self.features[rows] @ weights.mean)

    def expecting(self, weights: Coefficients, rows: Sequence[int]) -> Coefficients:
        """As if these rows had given just what is expected of them."""
        features = self.features[list(rows)]
        return weights.given_readings(
            features, features @ weights.mean, self._own_variance[list(rows)]
        )

    def predict(
        self, weights: Coefficients, observations: Sequence[Observation]
    ) -> tuple[Array, Array]:
        """Each row's log(speed) and its variance. `weights` must have learned from the observations."""
        means, variances = weights.predict(self.features)
        rows, gaps, noises = self._readings(observations)
        trust = self._own_variance[rows] / (self._own_variance[rows] + noises)
        means[rows] += trust * (gaps - means[rows])
        variances += self._own_variance
        variances[rows] = trust * noises
        return self._log_speed + means, variances

    def _readings(self, observations: Sequence[Observation]) -> tuple[Array, Array, Array]:
        timed = [each for each in observations if each.speed]
        rows = np.array([each.row for each in timed], np.intp)
        gaps = np.log(np.array([each.speed for each in timed], float)) - self._log_speed[rows]
        return rows, gaps, np.array([each.noise for each in timed]) ** 2


class MemoryResiduals:
    """The last feature is the room's: a gap there makes a recipe overflow, and leaves its peak as it was."""

    def __init__(self, prior: Prior, traits: Array) -> None:
        self._log_peak, self._log_fullness = np.log(prior.peak_bytes), np.log(prior.fullness)
        self._own_variance = (MEMORY_OWN * prior.memory_error) ** 2
        ones, state = np.ones((len(prior), 1)), prior.state_share[:, None]
        parts = [
            MEMORY_LEVEL * ones,
            1 - state,
            STATE_ERROR_SHARE * state,
            MEMORY_TRAIT * traits,
            MEMORY_ROOM * ones,
        ]
        self.features = _scaled(parts, prior.memory_error)
        self._is_room = np.arange(self.features.shape[1]) == self.features.shape[1] - 1

    def learn(self, weights: Coefficients, observations: Sequence[Observation]) -> Coefficients:
        rows, gaps = self._readings(observations)
        weights = weights.given_readings(
            self.features[rows] * ~self._is_room, gaps, self._own_variance[rows]
        )
        measured = dict(zip(rows.tolist(), gaps.tolist(), strict=True))
        # What fitted comes first, so that an OOM that contradicts it has the last word.
        for each in sorted(observations, key=lambda each: not each.fitted):
            if each.fitted is None:
                continue
            feature, overflow = self.features[each.row].astype(float), self._log_fullness[each.row]
            if each.fitted and each.row in measured:
                feature, overflow = feature * self._is_room, overflow + measured[each.row]
            sign = -1 if each.fitted else 1
            weights = weights.given_above(
                sign * feature, -sign * overflow, self._own_variance[each.row]
            )
        return weights

    def predict(
        self, weights: Coefficients, observations: Sequence[Observation]
    ) -> tuple[Array, Array, Array]:
        """Each row's gap in its peak, its gap in its fullness, and the variance of that."""
        means, variances = weights.predict(self.features)
        room = self.features[:, -1] * weights.mean[-1]
        rows, gaps = self._readings(observations)
        means[rows] = gaps + room[rows]
        return means - room, means, variances + self._own_variance

    def _readings(self, observations: Sequence[Observation]) -> tuple[Array, Array]:
        sized = [each for each in observations if each.peak_bytes]
        rows = np.array([each.row for each in sized], np.intp)
        return rows, np.log(np.array([each.peak_bytes for each in sized], float)) - self._log_peak[
            rows
        ]


def _scaled(parts: Sequence[Array], errors: Array) -> Array:
    features = np.ascontiguousarray(np.concatenate(parts, axis=1, dtype=np.float32))
    features *= errors[:, None]
    return features
