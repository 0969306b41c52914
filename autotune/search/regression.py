"""Bayesian linear regression, with outliers and with readings that are only a bound."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

TAIL_DEGREES = 3  # of the Student's t that robust readings follow
REWEIGHTINGS = 6
FAR_TAIL = -20.0  # below this many deviations the normal's tail is its asymptote


@dataclass(frozen=True)
class Readings:
    """What some readings say about the weights, in the form that adds up."""

    precision: Array
    pull: Array

    @classmethod
    def none(cls, size: int) -> "Readings":
        return cls(np.zeros((size, size)), np.zeros(size))

    def __add__(self, other: "Readings") -> "Readings":
        return Readings(self.precision + other.precision, self.pull + other.pull)

    def blurred(self, variance: float) -> "Readings":
        """What they say about other weights, which differ from these by so much."""
        damping = np.eye(len(self.pull)) + variance * self.precision
        return Readings(
            np.linalg.solve(damping, self.precision), np.linalg.solve(damping, self.pull)
        )


@dataclass(frozen=True)
class Coefficients:
    """A normal distribution. Features are scaled so that, before any reading, it is the standard one."""

    mean: Array
    covariance: Array

    @classmethod
    def unknown(cls, size: int, variance: float = 1.0) -> "Coefficients":
        return cls(np.zeros(size), variance * np.eye(size))

    def widened(self, variance: float) -> "Coefficients":
        return Coefficients(self.mean, self.covariance + variance * np.eye(len(self.mean)))

    def evidence(self) -> Readings:
        """All that was learned since `unknown`."""
        precision = np.linalg.inv(self.covariance)
        return Readings(precision - np.eye(len(self.mean)), precision @ self.mean)

    def given(self, evidence: Readings) -> "Coefficients":
        covariance = np.linalg.solve(
            np.eye(len(self.mean)) + self.covariance @ evidence.precision, self.covariance
        )
        mean = self.mean + covariance @ (evidence.pull - evidence.precision @ self.mean)
        return Coefficients(mean, (covariance + covariance.T) / 2)

    def given_readings(
        self, features: Array, readings: Array, variances: Array | float
    ) -> "Coefficients":
        weighted = features.T.astype(float) / variances
        return self.given(Readings(weighted @ features, weighted @ readings))

    def given_readings_with_outliers(
        self, features: Array, readings: Array, variances: Array
    ) -> "Coefficients":
        """A reading that the others and the prior cannot explain counts for less."""
        weights = self.given_readings(features, readings, variances)
        for _ in range(REWEIGHTINGS):
            squares = (readings - features @ weights.mean) ** 2
            inflated = (TAIL_DEGREES * variances + squares) / TAIL_DEGREES
            weights = self.given_readings(features, readings, inflated)
        return weights

    def given_above(self, feature: Array, bound: float, variance: float) -> "Coefficients":
        """The normal that is nearest to this one, cut to where a reading is above the bound."""
        direction = self.covariance @ feature
        deviation = math.sqrt(feature @ direction + variance)
        margin = float(feature @ self.mean - bound) / deviation
        if margin < FAR_TAIL:
            hazard = -margin - 1 / margin
        else:
            hazard = (
                math.sqrt(2 / math.pi)
                * math.exp(-(margin**2) / 2)
                / math.erfc(-margin / math.sqrt(2))
            )
        shrink = min(1.0, hazard * (hazard + margin)) / deviation**2
        return Coefficients(
            self.mean + direction * hazard / deviation,
            self.covariance - shrink * np.outer(direction, direction),
        )

    def misfit(self, features: Array, readings: Array, variances: Array) -> float:
        """Chi-squared: about the number of readings, if they are as expected."""
        learned = self.given_readings(features, readings, variances)
        return float(
            (readings - features @ self.mean) / variances @ (readings - features @ learned.mean)
        )

    def predict(self, features: Array) -> tuple[Array, Array]:
        """The mean and the variance for each row."""
        spread = features @ self.covariance.astype(features.dtype)
        variances = np.einsum("ij,ij->i", spread, features).astype(float)
        return (features @ self.mean.astype(features.dtype)).astype(float), np.maximum(0, variances)
