"""The surrogate model is the prior, corrected by all that has been measured."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from autotune.priors.uncertainty import SAFE, chance_above_zero, chance_of_fitting
from autotune.search.errors import Errors, memory_errors, time_errors
from autotune.search.features import Feature, Features
from autotune.search.hypotheses import LOG_CHANCES
from autotune.search.observations import MEMORY, TIME, Observation, ObservedRuns, Quantity, Reading
from autotune.search.prior import Prior
from autotune.search.regression import Array, Coefficients, chances_from
from autotune.search.residuals import Misfit, Predicted, Residuals

# After an OOM, a candidate that is predicted to need as much keeps this share of its chance.
CHANCE_KEPT_AFTER_OOM = 0.3
CHANCE_KEPT_WHILE_AT_RISK = 0.1  # the same, while a trial that may be an OOM is running
ROWS_AT_A_TIME = 8000  # so that the arrays stay in the processor's cache


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A forecast says what each candidate is expected to do.

    The errors are standard deviations of logarithms.
    """

    speed: Array
    """The speed under the likeliest cause. Before any run, it is the prior's."""
    speed_error: Array
    hedged_speed: Array
    """The geometric mean over all causes, by which trials are chosen."""
    upside_error: Array
    """How far the speed may be above that. A hidden cause seldom speeds a recipe up."""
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


def _unknown() -> Coefficients:
    return Coefficients.unknown(LOG_CHANCES)


@dataclass(frozen=True, kw_only=True)
class WarmStart:
    """A warm start is what a surrogate takes over from earlier runs."""

    features: Sequence[Feature] = ()
    """The features of the settings that the weights have."""
    time_weights: Coefficients = field(default_factory=_unknown)
    memory_weights: Coefficients = field(default_factory=_unknown)
    """The weights are what the runs of other problems have shown."""
    time_misfit: Misfit = field(default_factory=Misfit)
    same_problem: Sequence[ObservedRuns] = ()


class Surrogate:
    """A surrogate models every candidate's speed and memory, and learns the prior's errors."""

    def __init__(self, prior: Prior, warm_start: WarmStart | None = None) -> None:
        self.prior = prior
        self.start = warm_start or WarmStart()
        grids = [prior.grid, *(runs.prior.grid for runs in self.start.same_problem)]
        self.features = Features(grids, self.start.features)
        settings = self.features.of(prior.grid)
        self.time_errors = time_errors(prior, settings)
        self.memory_errors = memory_errors(prior, settings)
        self.overflowed_earlier = [
            row for runs in self.start.same_problem for row in _rows_that_overflowed(prior, runs)
        ]

    def forecast(
        self, observations: Sequence[Observation] = (), running: Sequence[int] = ()
    ) -> Forecast:
        """Return the forecast, given the finished trials and the rows that are still running."""
        return Posterior(self, observations, running).forecast()


def _rows_that_overflowed(prior: Prior, earlier: ObservedRuns) -> list[int]:
    """Return the prior's rows whose recipes ran out of memory in those runs, with as much."""
    found = []
    for seen in earlier.observations:
        if seen.fitted is False:
            rows = prior.grid.rows_with(earlier.prior.grid.row(seen.row, prior.grid.fields))
            found += rows[prior.limit_bytes[rows] <= earlier.prior.limit_bytes[seen.row]].tolist()
    return found


class Posterior:
    """A posterior is all that the trials so far say about the candidates."""

    def __init__(
        self,
        surrogate: Surrogate,
        observations: Sequence[Observation] = (),
        running: Sequence[int] = (),
    ) -> None:
        self._surrogate = surrogate
        self._observations = observations
        self._running = running
        start = surrogate.start
        self.time = self._learn(TIME, surrogate.time_errors, start.time_weights, running)
        self.time.assume_expected(range(len(running)))
        self.memory = self._learn(MEMORY, surrogate.memory_errors, start.memory_weights)
        # Each regression began with the chances from before any run.
        self.chances = chances_from(
            self.time.weights.log_chances + self.memory.weights.log_chances - LOG_CHANCES
        )
        misfit = self.time.misfit(self.chances).plus(start.time_misfit)
        self._variance_factor = misfit.variance_factor

    def _learn(
        self, quantity: Quantity, errors: Errors, start: Coefficients, running: Sequence[int] = ()
    ) -> Residuals:
        """Return what the runs show of one figure. Any that are running come first."""
        surrogate = self._surrogate
        rows, finished = quantity.read(ObservedRuns(surrogate.prior, self._observations))
        parts = [errors.take(np.array([*running, *rows], np.intp))]
        readings = [Reading(None)] * len(running) + finished
        for runs in surrogate.start.same_problem:
            earlier_errors, earlier = quantity.of_earlier(runs, surrogate.features)
            parts.append(earlier_errors)
            readings += earlier
        return Residuals(start, quantity.loadings, Errors.joined(parts), readings)

    def forecast(self) -> Forecast:
        """Return what each candidate is expected to do."""
        surrogate, prior = self._surrogate, self._surrogate.prior
        time = self._predict(self.time, surrogate.time_errors)
        peak = self._predict(self.memory, surrogate.memory_errors)
        limit_residuals, limit_variances = self.memory.limit_residuals(
            surrogate.memory_errors, self.chances
        )
        memory_error = np.sqrt(peak.variance + limit_variances)
        return Forecast(
            speed=prior.speed * np.exp(-time.likeliest),
            hedged_speed=prior.speed * np.exp(-time.mean),
            speed_error=np.sqrt(time.variance * self._variance_factor),
            upside_error=np.sqrt(time.lower_variance * self._variance_factor),
            peak_bytes=prior.peak_bytes * np.exp(peak.likeliest),
            limit_bytes=prior.limit_bytes,
            memory_error=memory_error,
            fit_probability=self._fit_probability(peak.mean + limit_residuals, memory_error),
        )

    def _predict(self, residuals: Residuals, errors: Errors) -> Predicted:
        parts = [
            residuals.predict(errors.take(slice(start, start + ROWS_AT_A_TIME)), self.chances)
            for start in range(0, len(errors), ROWS_AT_A_TIME)
        ]
        columns = zip(*parts, strict=True)
        return Predicted(*(np.concatenate(column, dtype=float) for column in columns))

    def _fit_probability(self, use_residuals: Array, memory_error: Array) -> Array:
        prior, running = self._surrogate.prior, self._running
        memory_use = prior.fullness
        chances: Array = chance_above_zero(-np.log(memory_use) - use_residuals, memory_error)
        chances *= prior.offload_fit_probability
        chances[memory_use >= self._least_use_that_overflowed()] *= CHANCE_KEPT_AFTER_OOM
        chances[self._surrogate.overflowed_earlier] = 0
        for seen in self._observations:
            if seen.fitted is not None:
                chances[seen.row] = seen.fitted

        # A risky trial's result is worth waiting for, before the same risk is taken again.
        risky_uses = [memory_use[row] for row in running if chances[row] < SAFE]
        if risky_uses:
            same_risk = memory_use >= min(risky_uses)
            same_risk[list(running)] = False
            chances[same_risk] *= CHANCE_KEPT_WHILE_AT_RISK
        return chances

    def _least_use_that_overflowed(self) -> float:
        """Return the least predicted memory use of a recipe that ran out of memory.

        Where a recipe with more has fitted, the prior's order is wrong, and is not used.
        """
        surrogate = self._surrogate
        uses: dict[bool | None, list[float]] = {True: [], False: [], None: []}
        today = ObservedRuns(surrogate.prior, self._observations)
        for runs in (today, *surrogate.start.same_problem):
            for seen in runs.observations:
                uses[seen.fitted].append(runs.prior.fullness[seen.row])
        most_that_fitted = max(uses[True], default=0)
        return float(min((use for use in uses[False] if use >= most_that_fitted), default=np.inf))
