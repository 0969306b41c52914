"""Speed and memory each have a regression of their residual, log(measured / predicted)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from autotune.priors.time.step import TIME_CATEGORIES, TRANSFERS
from autotune.priors.uncertainty import STATE_ERROR_SHARE
from autotune.search.prior import Prior
from autotune.search.regression import Array, Coefficients

# How large each part of a residual may be, as a share of the prior's error.
SPEED_INTERCEPT = 1.5  # common to all candidates
SPEED_CATEGORY = 1.0  # on each category of the step's time
SPEED_TRANSFER = 2.0  # on a category that moves data: links vary more than kernels do
SPEED_SETTING = 0.15  # on each feature of the settings
SPEED_SETTING_ALONE = 0.5  # the same, where the time has no categories
SPEED_OWN = 0.3  # of one candidate alone
SPEED_OWN_TRANSFER = 1.3  # more of that, for a step that does nothing but move data
MEMORY_INTERCEPT = 0.5
MEMORY_SETTING = 0.15
MEMORY_OWN = 0.15
MEMORY_CAPACITY = 0.15  # in what the device has free, which no measured peak shows

# Once a sweep has had more trials than this, they say more about those sizes than the table does.
ASSUMED_SIZES_IN_TRIALS = 4
MAX_VARIANCE_INFLATION = 9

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


class SpeedResiduals:
    """This regresses the speed's residual on a step's time shares and a recipe's settings."""

    def __init__(self, prior: Prior, setting_features: Array) -> None:
        self._log_speed = np.log(prior.speed)
        shares = prior.time_shares
        is_transfer = np.isin(TIME_CATEGORIES, TRANSFERS)
        own_share = SPEED_OWN**2 + SPEED_OWN_TRANSFER**2 * (shares @ is_transfer)
        self._own_variance = own_share * prior.time_error**2
        columns = [
            np.full((len(prior), 1), SPEED_INTERCEPT),
            np.where(is_transfer, SPEED_TRANSFER, SPEED_CATEGORY) * shares,
            (SPEED_SETTING if shares.any() else SPEED_SETTING_ALONE) * setting_features,
        ]
        self.features = _scaled(columns, prior.time_error)

    def learn(self, weights: Coefficients, observations: Sequence[Observation]) -> Coefficients:
        """Return the weights, given the observations."""
        rows, residuals, noise_variances = self._measured(observations)
        variances = self._own_variance[rows] + noise_variances
        return weights.given_targets_with_outliers(self.features[rows], residuals, variances)

    def variance_inflation(
        self, weights: Coefficients, observations: Sequence[Observation]
    ) -> float:
        """Return the factor by which the variances have proved too small.

        `weights` must be those from before the observations.
        """
        rows, residuals, noise_variances = self._measured(observations)
        variances = self._own_variance[rows] + noise_variances
        misfit = weights.chi_squared(self.features[rows], residuals, variances)
        factor = (ASSUMED_SIZES_IN_TRIALS + misfit) / (ASSUMED_SIZES_IN_TRIALS + len(rows))
        return min(MAX_VARIANCE_INFLATION, max(1, factor))

    def remember(self, weights: Coefficients, observations: Sequence[Observation]) -> None:
        """Move the prior's speed of each observed row by what the weights leave unexplained.

        `weights` must have learned from the observations.
        """
        rows, residuals, noise_variances = self._measured(observations)
        unexplained = residuals - self.features[rows] @ weights.mean
        self._log_speed[rows] += self._trust(rows, noise_variances) * unexplained

    def assume_expected(self, weights: Coefficients, rows: Sequence[int]) -> Coefficients:
        """Return the weights as if these rows had given just what is expected of them."""
        features = self.features[list(rows)]
        variances = self._own_variance[list(rows)]
        return weights.given_targets(features, features @ weights.mean, variances)

    def predict(
        self, weights: Coefficients, observations: Sequence[Observation]
    ) -> tuple[Array, Array]:
        """Return each row's log(speed) and its variance.

        `weights` must have learned from the observations.
        """
        means, variances = weights.predict(self.features)
        rows, residuals, noise_variances = self._measured(observations)
        trust = self._trust(rows, noise_variances)
        means[rows] += trust * (residuals - means[rows])
        variances += self._own_variance
        variances[rows] = trust * noise_variances
        return self._log_speed + means, variances

    def _trust(self, rows: Array, noise_variances: Array) -> Array:
        """Return the share of an unexplained residual that is its candidate's own, not noise."""
        trust: Array = self._own_variance[rows] / (self._own_variance[rows] + noise_variances)
        return trust

    def _measured(self, observations: Sequence[Observation]) -> tuple[Array, Array, Array]:
        """Return the timed rows, their residuals and the variances of their noise."""
        timed = [trial for trial in observations if trial.speed]
        rows = np.array([trial.row for trial in timed], np.intp)
        speeds = np.array([trial.speed for trial in timed], float)
        noises = np.array([trial.noise for trial in timed])
        return rows, np.log(speeds) - self._log_speed[rows], noises**2


class MemoryResiduals:
    """This regresses the memory's residual on what the peak holds and a recipe's settings.

    The last feature is the device's capacity. An error there makes a recipe overflow, and leaves
    its peak as it was.
    """

    def __init__(self, prior: Prior, setting_features: Array) -> None:
        self._log_peak = np.log(prior.peak_bytes)
        self._log_memory_use = np.log(prior.fullness)
        self._own_variance = (MEMORY_OWN * prior.memory_error) ** 2
        ones = np.ones((len(prior), 1))
        state_share = prior.state_share[:, None]
        columns = [
            MEMORY_INTERCEPT * ones,
            1 - state_share,
            STATE_ERROR_SHARE * state_share,
            MEMORY_SETTING * setting_features,
            MEMORY_CAPACITY * ones,
        ]
        self.features = _scaled(columns, prior.memory_error)
        self._is_capacity = np.zeros(self.features.shape[1], bool)
        self._is_capacity[-1] = True

    def learn(self, weights: Coefficients, observations: Sequence[Observation]) -> Coefficients:
        """Return the weights, given the measured peaks, and given what fitted and what did not."""
        rows, residuals = self._measured(observations)
        peak_features = np.where(self._is_capacity, 0, self.features[rows])
        weights = weights.given_targets(peak_features, residuals, self._own_variance[rows])

        peak_residuals = dict(zip(rows.tolist(), residuals.tolist(), strict=True))
        # What fitted comes first, so that an OOM that contradicts it has the last word.
        for trial in observations:
            if trial.fitted:
                weights = self._given_fit(weights, trial.row, peak_residuals.get(trial.row))
        for trial in observations:
            if trial.fitted is not None and not trial.fitted:
                weights = self._given_overflow(weights, trial.row)
        return weights

    def predict(
        self, weights: Coefficients, observations: Sequence[Observation]
    ) -> tuple[Array, Array, Array]:
        """Return each row's residual of its peak, that of its memory use, and the variance."""
        means, variances = weights.predict(self.features)
        capacity_residuals = self.features[:, -1] * weights.mean[-1]
        rows, peak_residuals = self._measured(observations)
        means[rows] = peak_residuals + capacity_residuals[rows]
        return means - capacity_residuals, means, variances + self._own_variance

    def _given_fit(
        self, weights: Coefficients, row: int, peak_residual: float | None
    ) -> Coefficients:
        """Return the weights, given that the row's log(memory use) + residual is below 0."""
        features = self.features[row].astype(float)
        log_memory_use = self._log_memory_use[row]
        if peak_residual is not None:  # the peak is known, so only the capacity is uncertain
            features = np.where(self._is_capacity, features, 0)
            log_memory_use += peak_residual
        return weights.given_above(-features, log_memory_use, self._own_variance[row])

    def _given_overflow(self, weights: Coefficients, row: int) -> Coefficients:
        """Return the weights, given that the row's log(memory use) + residual is above 0."""
        features = self.features[row].astype(float)
        return weights.given_above(features, -self._log_memory_use[row], self._own_variance[row])

    def _measured(self, observations: Sequence[Observation]) -> tuple[Array, Array]:
        """Return the rows with a measured peak, and their residuals."""
        with_peak = [trial for trial in observations if trial.peak_bytes]
        rows = np.array([trial.row for trial in with_peak], np.intp)
        peaks_bytes = np.array([trial.peak_bytes for trial in with_peak], float)
        return rows, np.log(peaks_bytes) - self._log_peak[rows]


def _scaled(columns: Sequence[Array], errors: Array) -> Array:
    """Return the columns as one matrix, with each row multiplied by the prior's error."""
    features = np.ascontiguousarray(np.concatenate(columns, axis=1, dtype=np.float32))
    features *= errors[:, None]
    return features
