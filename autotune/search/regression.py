"""This is Bayesian linear regression, with outliers and with targets that are only a bound.

It runs under several hypotheses at once. They shift the targets, and share one covariance.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

STUDENT_T_DEGREES = 3  # of freedom, for the noise of targets that may be outliers
REWEIGHTINGS = 4
FAR_TAIL = -20.0  # below this many deviations, the normal's tail is its asymptote


@dataclass(frozen=True)
class Coefficients:
    """This is a normal distribution over the weights, for each hypothesis.

    Features are scaled so that, before any data, it is the standard normal.
    """

    means: Array
    """One row for each weight, and one column for each hypothesis."""
    covariance: Array
    log_chances: Array
    """The logarithm of each hypothesis's chance, up to a constant."""

    @classmethod
    def unknown(cls, log_chances: Array) -> "Coefficients":
        """Return a distribution that has no weights yet."""
        return cls(np.zeros((0, len(log_chances))), np.zeros((0, 0)), log_chances)

    @property
    def chances(self) -> Array:
        """The chance of each hypothesis."""
        return chances_from(self.log_chances)

    def resized(self, size: int) -> "Coefficients":
        """Return the distribution of the first `size` weights. Nothing is known of any new one."""
        kept = min(size, len(self.means))
        means = np.zeros((size, len(self.log_chances)))
        means[:kept] = self.means[:kept]
        covariance = np.eye(size)
        covariance[:kept, :kept] = self.covariance[:kept, :kept]
        return replace(self, means=means, covariance=covariance)

    def given_targets(self, features: Array, targets: Array, variances: Array) -> "Coefficients":
        """Return the posterior, given a row of targets with normal noise for each of features."""
        shared = features @ self.covariance
        precision = np.linalg.inv(shared @ features.T + np.diag(variances))
        errors = targets - features @ self.means
        gain = shared.T @ precision
        misfits = (errors * (precision @ errors)).sum(axis=0)
        return Coefficients(
            self.means + gain @ errors,
            self.covariance - gain @ shared,
            self.log_chances - misfits / 2,
        )

    def given_targets_with_outliers(
        self, features: Array, targets: Array, variances: Array, first_variances: Array
    ) -> "Coefficients":
        """Return the posterior in which a target that nothing else explains counts for less.

        The first fit has `first_variances`, which must be wide enough that it follows no outlier.
        """
        weights = self.given_targets(features, targets, first_variances)
        for _ in range(REWEIGHTINGS):
            squares = (targets - features @ weights.means) ** 2 @ weights.chances
            inflated = (STUDENT_T_DEGREES * variances + squares) / STUDENT_T_DEGREES
            weights = self.given_targets(features, targets, inflated)
        return weights

    def given_above(self, features: Array, bounds: Array, variance: float) -> "Coefficients":
        """Return the normals nearest to the posterior, given that one target is above a bound."""
        direction = self.covariance @ features
        deviation = math.sqrt(features @ direction + variance)
        margins = (features @ self.means - bounds) / deviation
        log_likelihoods = np.array([_log_chance_below(margin) for margin in margins])
        ratios = np.exp(_log_density(margins) - log_likelihoods)
        log_chances = self.log_chances + log_likelihoods
        shrink = np.clip(ratios * (ratios + margins), 0, 1) @ chances_from(log_chances)
        return Coefficients(
            self.means + np.outer(direction, ratios) / deviation,
            self.covariance - shrink * np.outer(direction, direction) / deviation**2,
            log_chances,
        )

    def variances(self, features: Array) -> Array:
        """Return the variance of the target under one hypothesis, for each row of features."""
        spread = features @ self.covariance.astype(features.dtype)
        variances: Array = np.maximum(0, np.einsum("ij,ij->i", spread, features))
        return variances


def chances_from(log_chances: Array) -> Array:
    """Return chances that add up to 1, from their logarithms."""
    odds: Array = np.exp(log_chances - log_chances.max())
    return odds / float(odds.sum())


def square_root(covariance: Array) -> Array:
    """Return a matrix that gives the covariance when it is multiplied by its transpose."""
    variances, directions = np.linalg.eigh(covariance)
    root: Array = directions * np.sqrt(np.maximum(0, variances))
    return root


def _log_density(x: Any) -> Any:
    return -(x**2 + math.log(2 * math.pi)) / 2


def _log_chance_below(x: float) -> float:
    """Return the logarithm of the standard normal's probability below x."""
    if x < FAR_TAIL:
        return float(_log_density(x)) - math.log(-x - 1 / x)
    return math.log(math.erfc(-x / math.sqrt(2)) / 2)
