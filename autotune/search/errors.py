"""How far off the prior may be in each recipe's step time and memory, and in what ways.

A residual is log(measured / predicted). It is the effect of a hidden cause, plus a weighted sum of
features, plus a local part that similar recipes share, plus a small part of the recipe's own.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields

import numpy as np

from autotune.priors.causes import TIME_SCENARIOS
from autotune.priors.columns import Indices
from autotune.priors.time.step import TIME_CATEGORIES, TRANSFERS
from autotune.priors.uncertainty import STATE_ERROR_SHARE
from autotune.search.features import Encoded
from autotune.search.prior import Prior
from autotune.search.regression import Array

# The scenarios in which a coefficient doubles, and each one's usual error.
DOUBLINGS = [
    scenario for scenario in TIME_SCENARIOS if scenario.factor == 2 and scenario.cause.spread
]
DOUBLING_COLUMNS = [TIME_SCENARIOS.index(scenario) for scenario in DOUBLINGS]
SPREADS = np.array([scenario.cause.spread for scenario in DOUBLINGS])

# docs/benchmarks.md says how the sizes below were chosen.
# The standard deviation of each part of a step time's residual, as a share of the prior's error.
TIME_INTERCEPT = 1.6  # common to all recipes
TIME_CATEGORY = 0.5  # on each category of the step's time
TIME_SETTING = 0.4  # on each feature of the settings
TIME_LOCAL = 0.35
TIME_OWN = 0.1
# Beyond this, the prior's error is that of an unknown machine, and common to all recipes.
MOST_ERROR_BETWEEN_RECIPES = 0.3
# Links vary far more than kernels do. These are for a step that does nothing but move data.
TRANSFER_CATEGORY = 0.3
TRANSFER_LOCAL = 0.2
TRANSFER_OWN = 0.03
# An estimate with no categories may be in any unit, and all its error lies in its settings.
BARE_INTERCEPT = 25
BARE_SETTING = 0.5
BARE_LOCAL = 0.3

# The same for memory.
MEMORY_INTERCEPT = 0.5
MEMORY_ACTIVATIONS = 0.5
MEMORY_SETTING = 0.15
MEMORY_LOCAL = 0.15
MEMORY_OWN = 0.05
MEMORY_CAPACITY = 0.25  # in what the device has free, which no measured peak shows

# Recipes whose settings are this far apart have a correlation of 0.61 in their local parts.
LOCAL_REACH = 0.6


@dataclass(frozen=True, kw_only=True)
class Errors:
    """These are the ways in which one figure may be off, with a row for each recipe."""

    effects: Array
    """The share by which each scenario of a hidden cause raises the figure."""
    features: Array
    """Each is scaled so that its weight is a standard normal. The intercept comes first,
    and the settings last."""
    positions: Array
    local: Array
    """The standard deviation of the local part."""
    own: Array
    """That of the recipe's own part."""
    limit: Array
    """That of the limit which the figure must stay below."""

    def __len__(self) -> int:
        return len(self.own)

    def take(self, rows: Indices | slice) -> "Errors":
        """Return the errors of these rows alone."""
        return Errors(**{field.name: getattr(self, field.name)[rows] for field in fields(self)})

    @classmethod
    def joined(cls, parts: Sequence["Errors"]) -> "Errors":
        """Return the rows of all the parts, in their order."""
        names = [field.name for field in fields(cls)]
        return cls(**{name: np.concatenate([getattr(p, name) for p in parts]) for name in names})

    def squared_distances(self, other: "Errors") -> Array:
        """Return how far apart the settings of each row and each of the other's are, squared."""
        ours, theirs = self.positions.astype(float), other.positions.astype(float)
        squares = np.einsum("ij,ij->i", ours, ours)[:, None] + np.einsum("ij,ij->i", theirs, theirs)
        distances: Array = np.maximum(0, squares - 2 * ours @ theirs.T)
        return distances


def local_correlation(squared_distances: Array) -> Array:
    """Return the correlation between the local parts of recipes that are so far apart."""
    correlation: Array = np.exp(-squared_distances / (2 * LOCAL_REACH**2))
    return correlation


def time_errors(prior: Prior, settings: Encoded) -> Errors:
    """Return the errors of the step times, given the features of the settings."""
    shares = prior.time_shares
    if shares.any():
        intercept, setting_share, local_share = TIME_INTERCEPT, TIME_SETTING, TIME_LOCAL
        error = np.minimum(prior.time_error, MOST_ERROR_BETWEEN_RECIPES)
    else:
        intercept, setting_share, local_share = BARE_INTERCEPT, BARE_SETTING, BARE_LOCAL
        error = prior.time_error
    is_transfer = np.isin(TIME_CATEGORIES, TRANSFERS)
    # A coefficient's weight is in doublings, each of which has the effect of its scenario.
    by_doubling = np.log1p(prior.time_effects[:, DOUBLING_COLUMNS])
    columns = [
        intercept * prior.time_error[:, None],
        SPREADS * by_doubling,
        np.hypot(TIME_CATEGORY * error[:, None], TRANSFER_CATEGORY * is_transfer) * shares,
        setting_share * error[:, None] * settings.features,
    ]
    transfers = np.sqrt(shares @ is_transfer)
    return Errors(
        effects=prior.time_effects,
        features=np.concatenate(columns, axis=1, dtype=np.float32),
        positions=settings.positions,
        local=np.hypot(local_share * error, TRANSFER_LOCAL * transfers),
        own=np.hypot(TIME_OWN * error, TRANSFER_OWN * transfers),
        limit=np.zeros(len(prior)),
    )


def memory_errors(prior: Prior, settings: Encoded) -> Errors:
    """Return the errors of the peaks, given the features of the settings."""
    state_share, error = prior.state_share[:, None], prior.memory_error[:, None]
    columns = [
        MEMORY_INTERCEPT * error,
        MEMORY_ACTIVATIONS * error * (1 - state_share),
        STATE_ERROR_SHARE * error * state_share,
        MEMORY_SETTING * error * settings.features,
    ]
    return Errors(
        effects=prior.memory_effects,
        features=np.concatenate(columns, axis=1, dtype=np.float32),
        positions=settings.positions,
        local=MEMORY_LOCAL * prior.memory_error,
        own=MEMORY_OWN * prior.memory_error,
        limit=MEMORY_CAPACITY * prior.memory_error,
    )
