"""This is Bayesian linear regression, with outliers and with targets that are only a bound."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

STUDENT_T_DEGREES = 3  # of freedom, for the noise of targets that may be outliers
REWEIGHTINGS = 6
FAR_TAIL = -20.0  # below this many deviations, the normal's tail is its asymptote


@dataclass(frozen=True)
class Information:
    """This is evidence on the weights in information form, in which independent data add up."""

    precision: Array
    weighted_mean: Array  # the precision times the mean

    @classmethod
    def none(cls, size: int) -> "Information":
        """Return the information in no data at all."""
        return cls(np.zeros((size, size)), np.zeros(size))

    def __add__(self, other: "Information") -> "Information":
        return Information(
            self.precision + other.precision, self.weighted_mean + other.weighted_mean
        )

    def blurred(self, variance: float) -> "Information":
        """Return what the data say about other weights, which differ by this variance."""
        damping = np.eye(len(self.weighted_mean)) + variance * self.precision
        return Information(
            np.linalg.solve(damping, self.precision), np.linalg.solve(damping, self.weighted_mean)
        )


@dataclass(frozen=True)
class Coefficients:
    """This is a normal distribution over the weights.

    Features are scaled so that, before any data, it is the standard normal.
    """

    mean: Array
    covariance: Array

    @classmethod
    def unknown(cls, size: int, variance: float = 1.0) -> "Coefficients":
        """Return the distribution before any data."""
        return cls(np.zeros(size), variance * np.eye(size))

    def widened(self, variance: float) -> "Coefficients":
        """Return the distribution with this variance added to every weight."""
        return Coefficients(self.mean, self.covariance + variance * np.eye(len(self.mean)))

    def information(self) -> Information:
        """Return all that was learned since the standard normal."""
        precision = np.linalg.inv(self.covariance)
        return Information(precision - np.eye(len(self.mean)), precision @ self.mean)

    def given(self, data: Information) -> "Coefficients":
        """Return the posterior."""
        identity = np.eye(len(self.mean))
        covariance = np.linalg.solve(identity + self.covariance @ data.precision, self.covariance)
        mean = self.mean + covariance @ (data.weighted_mean - data.precision @ self.mean)
        return Coefficients(mean, (covariance + covariance.T) / 2)

    def given_targets(
        self, features: Array, targets: Array, variances: Array | float
    ) -> "Coefficients":
        """Return the posterior, given a target with normal noise for each row of features."""
        weighted = features.T.astype(float) / variances
        return self.given(Information(weighted @ features, weighted @ targets))

    def given_targets_with_outliers(
        self, features: Array, targets: Array, variances: Array
    ) -> "Coefficients":
        """Return the posterior in which a target that nothing else explains counts for less."""
        weights = self.given_targets(features, targets, variances)
        for _ in range(REWEIGHTINGS):
            squares = (targets - features @ weights.mean) ** 2
            inflated = (STUDENT_T_DEGREES * variances + squares) / STUDENT_T_DEGREES
            weights = self.given_targets(features, targets, inflated)
        return weights

    def given_above(self, features: Array, bound: float, variance: float) -> "Coefficients":
        """Return the normal nearest to the posterior, given that one target is above a bound."""
        direction = self.covariance @ features
        deviation = math.sqrt(features @ direction + variance)
        margin = float(features @ self.mean - bound) / deviation
        ratio = _inverse_mills_ratio(margin)
        shrink = min(1.0, ratio * (ratio + margin)) / deviation**2
        return Coefficients(
            self.mean + direction * ratio / deviation,
            self.covariance - shrink * np.outer(direction, direction),
        )

    def chi_squared(self, features: Array, targets: Array, variances: Array) -> float:
        """Return the targets' misfit, which is about their number if they are as expected."""
        posterior = self.given_targets(features, targets, variances)
        errors_before = targets - features @ self.mean
        errors_after = targets - features @ posterior.mean
        return float(errors_before / variances @ errors_after)

    def predict(self, features: Array) -> tuple[Array, Array]:
        """Return the mean and the variance of the target, for each row of features."""
        means = features @ self.mean.astype(features.dtype)
        spread = features @ self.covariance.astype(features.dtype)
        variances = np.einsum("ij,ij->i", spread, features)
        return means.astype(float), np.maximum(0, variances.astype(float))


def _inverse_mills_ratio(x: float) -> float:
    """Return the standard normal's density at x, over its probability below x."""
    if x < FAR_TAIL:
        return -x - 1 / x
    return math.sqrt(2 / math.pi) * math.exp(-(x**2) / 2) / math.erfc(-x / math.sqrt(2))
