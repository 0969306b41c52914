"""Estimate every row of a run table, and score the estimates against what the table measured."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from autotune.inputs.tables.run_row import RunRow
from autotune.planning.correction import Correction, correction_of
from autotune.planning.ranking import Estimator
from autotune.planning.unstated import PossibleRun, possible_runs, weight_of
from autotune.priors.columns import Recipes
from autotune.priors.evidence import Evidence
from autotune.priors.predict import PriorEstimates, estimate_recipes
from autotune.priors.uncertainty import INTERVAL, Uncertainty, uncertainty_of
from autotune.schema.problem import Problem

# An interval is sought at so many speeds, within so many standard deviations of the possible runs.
INTERVAL_POINTS = 200
INTERVAL_REACH = 3


@dataclass(frozen=True, kw_only=True)
class PredictedRow:
    """A row of a run table with its prediction. The memory is of the rank that the row names."""

    row: RunRow
    """The row, with the likeliest value in each setting that it leaves unstated."""
    tokens_per_s_per_device: float
    allocated_bytes: float
    reserved_bytes: float
    device_bytes: float
    memory_error: float
    memory_use: float
    fit_probability: float
    transfer_share: float
    launch_share: float
    possible_speeds: tuple[tuple[float, float], ...]
    """The weight and the speed of each run that the row may describe. The weights add up to 1."""
    correction: Correction | None = None
    """How `search.history` changed these figures, if it did."""

    def speed_interval(self, evidence: Evidence | None = None) -> tuple[float, float]:
        """Return the prediction interval of the tokens/s/device, over all the possible runs."""
        uncertainty = self._uncertainty(evidence)
        if len(self.possible_speeds) == 1:
            return uncertainty.interval(self.tokens_per_s_per_device)
        from scipy.special import ndtr  # here, so that `plan` does not wait for its import

        weights, speeds = np.array(self.possible_speeds).T
        centres, reach = np.log(speeds), INTERVAL_REACH * uncertainty.error
        points = np.linspace(centres.min() - reach, centres.max() + reach, INTERVAL_POINTS)
        chances_below = ndtr((points[:, None] - centres) / uncertainty.error) @ weights
        tail = (1 - INTERVAL) / 2
        low, high = np.exp(np.interp([tail, 1 - tail], chances_below, points))
        return float(low), float(high)

    def _uncertainty(self, evidence: Evidence | None) -> Uncertainty:
        problem, recipe = self.row.problem, self.row.recipe
        of_prior = uncertainty_of(problem, recipe, self.transfer_share, self.launch_share, evidence)
        if self.correction:
            return self.correction.uncertainty(problem, recipe, of_prior, evidence)
        return of_prior

    def is_within(self, interval: tuple[float, float]) -> bool:
        """Return whether the run has a measured speed, and that lies within this interval."""
        low, high = interval
        return low <= (self.row.tokens_per_s_per_device or 0) <= high

    @property
    def speed_ratio(self) -> float | None:
        """The predicted speed over the measured one, for a run that finished."""
        measured = self.row.tokens_per_s_per_device
        return self.tokens_per_s_per_device / measured if measured and self.row.finished else None

    @property
    def memory_ratio(self) -> float | None:
        """The predicted peak over the measured one, for a run that finished."""
        if not self.row.finished:
            return None
        if self.row.reserved_bytes:
            return self.reserved_bytes / self.row.reserved_bytes
        if self.row.allocated_bytes:
            return self.allocated_bytes / self.row.allocated_bytes
        if self.row.device_bytes:
            return self.device_bytes / self.row.device_bytes
        return None


def predict_rows(rows: Sequence[RunRow]) -> list[PredictedRow]:
    """Return each row with its prediction, as a mixture of the runs that it may describe.

    The speed and the memory are those of the likeliest of them. The chance of fitting and the
    speed's interval are over them all.
    """
    predicted: dict[int, PredictedRow] = {}
    # One problem at a time, so that a large table's possible runs are never all in memory.
    for _, indices in by_problem(rows):
        predicted.update(zip(indices, _mixtures([rows[index] for index in indices]), strict=True))
    return [predicted[index] for index in range(len(rows))]


def _mixtures(rows: Sequence[RunRow]) -> list[PredictedRow]:
    runs_by_row = [possible_runs(row) for row in rows]
    predictions = iter(predict_as_read([run.row for runs in runs_by_row for run in runs]))
    return [_mixture(runs, [next(predictions) for _ in runs]) for runs in runs_by_row]


def _mixture(runs: Sequence[PossibleRun], predictions: Sequence[PredictedRow]) -> PredictedRow:
    chances = [predicted.fit_probability for predicted in predictions]
    speeds = [predicted.tokens_per_s_per_device for predicted in predictions]
    weights = np.array(list(map(weight_of, runs, chances)))
    weights /= weights.sum()
    return replace(
        predictions[int(weights.argmax())],
        fit_probability=float(weights @ chances),
        possible_speeds=tuple(zip(weights.tolist(), speeds, strict=True)),
    )


def predict_as_read(
    rows: Sequence[RunRow], estimator: Estimator = estimate_recipes
) -> list[PredictedRow]:
    """Return each row with its prediction, at the default of each setting that it leaves unstated.

    The rows of one problem are estimated at once.
    """
    predicted = {}
    for problem, indices in by_problem(rows):
        estimates = estimator(problem, Recipes.of([rows[index].recipe for index in indices]))
        for place, index in enumerate(indices):
            predicted[index] = _predicted_row(rows[index], estimates, place)
    return [predicted[index] for index in range(len(rows))]


def by_problem(rows: Sequence[RunRow]) -> list[tuple[Problem, list[int]]]:
    """Return each problem with the indices of its rows."""
    indices = defaultdict(list)
    for index, row in enumerate(rows):
        # Models with equal settings may differ in their profiles, such as in a tower's depth.
        indices[row.problem, row.problem.model.profile].append(index)
    return [(problem, own) for (problem, _), own in indices.items()]


def median_error(ratios: Iterable[float | None]) -> tuple[float, int] | None:
    """Return the median absolute error of the ratios that are known, and how many they are."""
    errors = [abs(ratio - 1) for ratio in ratios if ratio is not None]
    return (statistics.median(errors), len(errors)) if errors else None


def _predicted_row(row: RunRow, estimates: PriorEstimates, place: int) -> PredictedRow:
    allocated_bytes, reserved_bytes = {
        "first": (estimates.first_stage_allocated_bytes, estimates.first_stage_reserved_bytes),
        "last": (estimates.last_stage_allocated_bytes, estimates.last_stage_reserved_bytes),
        "fullest": (estimates.allocated_bytes, estimates.reserved_bytes),
    }[row.memory_stage]
    speed = row.problem.tokens_per_s_per_device(float(estimates.step_time_s[place]))
    return PredictedRow(
        row=row,
        tokens_per_s_per_device=speed,
        allocated_bytes=float(allocated_bytes[place]),
        reserved_bytes=float(reserved_bytes[place]),
        device_bytes=float(reserved_bytes[place] + estimates.context_bytes[place]),
        memory_error=float(estimates.memory_error[place]),
        memory_use=float(estimates.memory_use[place]),
        fit_probability=float(estimates.fit_probability[place]),
        transfer_share=float(estimates.transfer_share[place]),
        launch_share=float(estimates.launch_share[place]),
        possible_speeds=((1.0, speed),),
        correction=correction_of(estimates, place),
    )
