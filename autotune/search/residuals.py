"""Step time and memory each have a regression of their residual, log(measured / predicted)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from autotune.search.errors import Errors, local_correlation
from autotune.search.hypotheses import of_likeliest_cause
from autotune.search.observations import RUN_NOISE, Reading
from autotune.search.regression import Array, Coefficients

DRIFT = 0.02  # how much all of today's runs may differ from earlier ones
SAME_RECIPE = 1e-4  # a squared distance between settings that is only rounding
JITTER = 1e-4  # keeps the local parts of two runs of one recipe apart, for the algebra
LEAST_SHARE_LEFT = 0.1  # no hidden cause leaves less of a figure than this
# The places of some weights.
DRIFT_WEIGHT, LIMIT_WEIGHT = -2, -1

# The assumed sizes of the errors weigh as much as this many runs. Clusters differ widely in them.
ASSUMED_SIZES_IN_RUNS = 0.5
VARIANCE_FACTORS = (0.25, 9)  # the least and the most by which they change the variances


class Misfit(NamedTuple):
    """This says how far some runs were from what was expected of them."""

    chi_squared: float = 0
    """It is about the number of runs if the errors have their assumed sizes."""
    runs: int = 0

    def plus(self, other: "Misfit") -> "Misfit":
        """Return the misfit of these runs and the other's together."""
        return Misfit(self.chi_squared + other.chi_squared, self.runs + other.runs)

    @property
    def variance_factor(self) -> float:
        """The factor on the assumed variances that the runs suggest."""
        factor = (ASSUMED_SIZES_IN_RUNS + self.chi_squared) / (ASSUMED_SIZES_IN_RUNS + self.runs)
        return float(np.clip(factor, *VARIANCE_FACTORS))


class Predicted(NamedTuple):
    """This is what is expected of each recipe's residual."""

    likeliest: Array
    """Its mean under the likeliest cause. Before any run that is 0."""
    mean: Array
    """Its mean over all causes, most of which make it larger."""
    variance: Array
    lower_variance: Array
    """The variance of a normal distribution that reaches as far below the mean."""


class Residuals:
    """This is what some runs have shown about the residuals of one figure.

    The weights are those of the features, then one for each run's local part, then those of the
    drift and of the limit. So it is a Gaussian process, written as a linear regression.
    """

    def __init__(
        self, start: Coefficients, loadings: Array, runs: Errors, readings: Sequence[Reading]
    ) -> None:
        self._loadings = loadings
        self._runs = runs
        distances = runs.squared_distances(runs)
        root = np.linalg.cholesky(local_correlation(distances) + JITTER * np.eye(len(runs)))
        self._whitening = np.linalg.inv(root).T

        features = self._features_of(runs, distances).astype(float)
        features[[reading.is_earlier for reading in readings], DRIFT_WEIGHT] = 0
        self._run_features, self._run_shifts = features, self._shifts(runs)
        self._measured = [run for run, seen in enumerate(readings) if seen.residual is not None]
        self._targets = np.array([readings[run].residual for run in self._measured])
        self._noises = np.array([readings[run].noise for run in self._measured])

        self._start = start.resized(features.shape[1])
        self.weights = self._given_bounds(self._given_measurements(self._start), readings)

    def _measurements(self) -> tuple[Array, Array, Array]:
        """Return the measured runs' features, their targets by hypothesis, and their variances."""
        runs = self._measured
        targets = self._targets[:, None] - self._run_shifts[runs]
        return self._run_features[runs], targets, self._runs.own[runs] ** 2 + self._noises**2

    def _given_measurements(self, start: Coefficients) -> Coefficients:
        runs = self._measured
        features, targets, variances = self._measurements()
        weights = start.given_targets_with_outliers(
            features, targets, variances, variances + self._runs.local[runs] ** 2
        )
        # The size of the errors is itself uncertain. So a hypothesis gains much by explaining the
        # runs exactly, and little by being the least bad.
        chi_squared = 2 * (start.log_chances - weights.log_chances)
        power = (ASSUMED_SIZES_IN_RUNS + len(runs)) / 2
        log_likelihoods = -power * np.log1p(chi_squared / ASSUMED_SIZES_IN_RUNS)
        return replace(weights, log_chances=start.log_chances + log_likelihoods)

    def _given_bounds(self, weights: Coefficients, readings: Sequence[Reading]) -> Coefficients:
        # What fitted comes first, so that an OOM that contradicts it has the last word.
        for fitted, sign in ((True, -1), (False, 1)):
            for run, reading in enumerate(readings):
                if reading.fitted is not fitted:
                    continue
                features = self._run_features[run].copy()
                features[LIMIT_WEIGHT] = self._runs.limit[run]
                bounds = reading.overflows_at - self._run_shifts[run]
                variance = self._runs.own[run] ** 2
                weights = weights.given_above(sign * features, sign * bounds, variance)
        return weights

    def assume_expected(self, runs: Sequence[int]) -> None:
        """Narrow the weights as if these runs had given just what is expected of them."""
        features = self._run_features[list(runs)]
        variances = self._runs.own[list(runs)] ** 2 + RUN_NOISE**2
        expected = features @ self.weights.means
        self.weights = self.weights.given_targets(features, expected, variances)

    def misfit(self, chances: Array) -> Misfit:
        """Return how far the measured runs were from what was expected before them."""
        after = self._start.given_targets(*self._measurements())
        chi_squared = 2 * (self._start.log_chances - after.log_chances) @ chances
        return Misfit(float(chi_squared), len(self._measured))

    def left_after(self, loading: Array) -> Array:
        """Return each measured residual, less the effect of the cause that has this loading."""
        left: Array = self._targets - np.log1p(self._runs.effects[self._measured] @ loading)
        return left

    def predict(self, recipes: Errors, chances: Array) -> Predicted:
        """Return what is expected of each recipe, given the chance of each hypothesis."""
        distances = recipes.squared_distances(self._runs)
        features = self._features_of(recipes, distances)
        by_hypothesis = self._shifts(recipes) + features @ self.weights.means.astype(np.float32)
        self._add_own_parts(by_hypothesis, recipes, distances)
        chances = chances.astype(np.float32)
        mean = by_hypothesis @ chances

        deviations = by_hypothesis - mean[:, None]
        local_features = features[:, recipes.features.shape[1] : DRIFT_WEIGHT]
        explained = np.einsum("ij,ij->i", local_features, local_features)
        unexplained = np.maximum(0, recipes.local**2 - explained) + recipes.own**2
        within_a_hypothesis = self.weights.variances(features) + unexplained
        return Predicted(
            likeliest=by_hypothesis @ of_likeliest_cause(chances),
            mean=mean,
            variance=within_a_hypothesis + deviations**2 @ chances,
            lower_variance=within_a_hypothesis + 2 * np.minimum(0, deviations) ** 2 @ chances,
        )

    def _add_own_parts(self, by_hypothesis: Array, recipes: Errors, distances: Array) -> None:
        """Give each recipe that has been measured what the weights leave unexplained of it."""
        runs = self._measured
        is_same = distances[:, runs] < SAME_RECIPE
        rows = np.flatnonzero(is_same.any(axis=1))
        shares = is_same[rows] / is_same[rows].sum(axis=1, keepdims=True)
        fitted = self._run_shifts[runs] + self._run_features[runs] @ self.weights.means
        unexplained = shares @ (self._targets[:, None] - fitted)
        # What is far beyond the noise is the recipe's own, however small that was expected to be.
        own_variances = recipes.own[rows, None] ** 2 + unexplained**2
        noise_variances = shares**2 @ self._noises[:, None] ** 2
        by_hypothesis[rows] += unexplained * own_variances / (own_variances + noise_variances)

    def limit_residuals(self, recipes: Errors, chances: Array) -> tuple[Array, Array]:
        """Return by how much the capacity is below its prediction, and the variance of that."""
        mean = self.weights.means[LIMIT_WEIGHT] @ chances
        variance = self.weights.covariance[LIMIT_WEIGHT, LIMIT_WEIGHT]
        return recipes.limit * mean, recipes.limit**2 * variance

    def _features_of(self, recipes: Errors, squared_distances: Array) -> Array:
        local = local_correlation(squared_distances) @ self._whitening
        local *= recipes.local[:, None]
        drift_and_limit = np.broadcast_to([DRIFT, 0], (len(recipes), 2))
        return np.concatenate([recipes.features, local, drift_and_limit], axis=1, dtype=np.float32)

    def _shifts(self, recipes: Errors) -> Array:
        """Return each recipe's residual under each hypothesis, before any weight."""
        factors = np.maximum(LEAST_SHARE_LEFT, 1 + recipes.effects @ self._loadings)
        shifts: Array = np.log(factors)
        return shifts
