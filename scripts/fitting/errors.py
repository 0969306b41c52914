"""Fit the sizes of the prior's errors to its residuals on runs that it was not fitted to."""

from collections.abc import Mapping, Sequence
from statistics import NormalDist

import numpy as np
from scipy.optimize import minimize

from autotune.priors.columns import Column
from autotune.priors.uncertainty import INTERVAL

# Each error starts at this figure, and is expected within a factor of e^SPREAD of it.
STARTS = {
    "time_error": 0.1,
    "measured_links_error": 0.3,
    "assumed_links_error": 0.5,
    "launch_error": 0.4,
    "experts_error": 0.2,
    "unseen_hardware_error": 0.2,
    "unseen_technique_error": 0.1,
}
SPREAD = 0.5
# A table's residuals go together, so it counts as only so many of them.
RESIDUALS_PER_TABLE = 3


def fit_errors(
    residuals: Column, exposures: Sequence[Mapping[str, float]], weights: Column
) -> dict[str, float]:
    """Return each error's size, given how much of it each run has. They add in quadrature.

    Together they are scaled so that the interval holds as many of these residuals as it claims.
    """
    names = list(exposures[0])
    sizes = np.array([[exposure[name] for name in names] for exposure in exposures])
    origin = np.log([STARTS[name] for name in names])

    def deviations(logs: Column) -> Column:
        return np.sqrt(sizes**2 @ np.exp(2 * logs))

    def loss(logs: Column) -> float:
        # This is Laplace's likelihood, since a few runs are far off.
        misfits = np.sqrt(2) * np.abs(residuals) / deviations(logs) + np.log(deviations(logs))
        pull = np.sum(((logs - origin) / SPREAD) ** 2) / 2
        return float(RESIDUALS_PER_TABLE * weights @ misfits + pull)

    logs = minimize(loss, origin).x
    scale = covering_deviation(residuals / deviations(logs), weights)
    return dict(zip(names, (scale * np.exp(logs)).tolist(), strict=True))


def covering_deviation(residuals: Column, weights: Column) -> float:
    """Return the standard deviation whose interval holds as many residuals as it claims."""
    reach = np.quantile(np.abs(residuals), INTERVAL, weights=weights, method="inverted_cdf")
    return float(reach / NormalDist().inv_cdf(0.5 + INTERVAL / 2))
