"""Fit a framework's overheads to runs.

The fit is in log space, with a robust loss and a pull towards the values at which it starts.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np
from scipy.optimize import minimize

from autotune.inputs.tables.run_row import RunRow
from autotune.planning.predict import PredictedRow, predict_rows
from autotune.priors.columns import Column
from autotune.priors.time.step import step_time
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.framework import OVERHEADS, Framework
from fitting.runs import PublishedRun, with_framework
from fitting.stacked_work import stacked_work

TIME_OVERHEADS = tuple(name for name in OVERHEADS if name != "activation_factor")
# The noise between days or releases. A residual beyond it counts in proportion, and not squared.
NOISE = 0.05
# A table's rows share one cluster and one release, so more than these add no weight.
INDEPENDENT_RUNS = 30
# How far, in log space, an overhead is expected to be from where the fit starts.
SPREADS = dict.fromkeys(OVERHEADS, 0.5) | {
    "kernel_factor": 0.2,
    "launch_us": 0.25,
    "activation_factor": 0.1,
}
ACTIVATION_FACTORS = (0.6, 1.0, 1.3, 2.0)

Selection = Callable[[PublishedRun], bool]


class TrainingSet:
    """Runs with their physics worked out once, so that any overheads are quick to try."""

    def __init__(self, runs: Sequence[PublishedRun], *, as_generic: bool) -> None:
        def rows(some: Sequence[PublishedRun]) -> list[RunRow]:
            return [run.as_generic if as_generic else run.row for run in some]

        usable = [run for run in runs if run.is_usable]
        self.timed = [run for run in usable if run.row.tokens_per_s_per_device]
        self._work = stacked_work(rows(self.timed))
        self._step_time_s = np.array([_step_time_s(row) for row in rows(self.timed)])

        self.sized = [run for run in usable if run.has_memory]
        grid = {factor: _predict_at(factor, rows(self.sized)) for factor in ACTIVATION_FACTORS}
        self._memory_ratios = _table_of("memory_ratio", grid)
        self._error_shares = np.array(
            [found.memory_error / found.row.problem.framework.memory_error for found in grid[1.0]]
        )

        # A run that reports no memory still says that it fitted.
        self._unsized = [run for run in usable if not run.has_memory]
        grid = {factor: _predict_at(factor, rows(self._unsized)) for factor in ACTIVATION_FACTORS}
        self._memory_use = _table_of("memory_use", grid)

    def speed_errors(self, framework: Framework) -> Column:
        """Return log(predicted / measured) for the speed of each timed run."""
        return np.log(self._step_time_s / step_time(self._work, framework).total)

    def scaled_memory_errors(self, framework: Framework) -> Column:
        """Return the same for the peak memory, on the scale of `Framework.memory_error`."""
        return _interpolated_log(self._memory_ratios, framework) / self._error_shares

    def fit(self, start: Framework, keep: Selection) -> Framework:
        """Return the profile with the overheads that best explain the selected runs."""
        fitted = _fit(start, TIME_OVERHEADS, self.speed_errors, weights(self.timed, keep))
        if not any(map(keep, self.sized)):
            return fitted  # runs that only say that they fitted can only ever lower the factor

        def memory_errors(framework: Framework) -> Column:
            overflows = np.maximum(0, _interpolated_log(self._memory_use, framework))
            return np.concatenate([_interpolated_log(self._memory_ratios, framework), overflows])

        weight = weights([*self.sized, *self._unsized], keep)
        return _fit(fitted, ("activation_factor",), memory_errors, weight)


def weights(runs: Sequence[PublishedRun], keep: Selection) -> Column:
    """Return each run's weight in a fit, which is 0 if it is not selected."""
    sizes = Counter(run.table for run in runs)
    return np.array(
        [min(1, INDEPENDENT_RUNS / sizes[run.table]) if keep(run) else 0 for run in runs]
    )


def spread(errors: Column, weight: Column) -> float:
    """Return the standard deviation whose interval covers as much of these errors as it claims."""
    size = np.quantile(np.abs(errors), INTERVAL, weights=weight, method="inverted_cdf")
    return float(size / NormalDist().inv_cdf(0.5 + INTERVAL / 2))


def _fit(
    start: Framework, names: Sequence[str], errors: Callable[[Framework], Column], weight: Column
) -> Framework:
    if not weight.any():
        return start
    origin = np.log([getattr(start, name) for name in names])
    spreads = np.array([SPREADS[name] for name in names])

    def at(logs: Column) -> Framework:
        return replace(start, **dict(zip(names, np.exp(logs).tolist(), strict=True)))

    def loss(logs: Column) -> float:
        misfit = weight @ np.sqrt(1 + (errors(at(logs)) / NOISE) ** 2)
        return float(misfit / 2 + np.sum(((logs - origin) / spreads) ** 2) / 2)

    bounds = [(None, 0) if name == "exposed_share" else (None, None) for name in names]
    return at(minimize(loss, origin, method="L-BFGS-B", bounds=bounds).x)


def _step_time_s(row: RunRow) -> float:
    problem = row.problem
    return problem.job.tokens_per_step / row.tokens_per_s_per_device / problem.cluster.devices


def _predict_at(activation_factor: float, rows: Sequence[RunRow]) -> list[PredictedRow]:
    scaled = {
        framework: replace(framework, activation_factor=activation_factor)
        for framework in {row.problem.framework for row in rows}
    }
    return predict_rows([with_framework(row, scaled[row.problem.framework]) for row in rows])


def _table_of(figure: str, grid: dict[float, list[PredictedRow]]) -> Column:
    """Return a figure with one row for each activation factor, and one column for each run."""
    return np.array([[getattr(found, figure) for found in rows] for rows in grid.values()])


def _interpolated_log(table: Column, framework: Framework) -> Column:
    """Return the log of each run's figure at the framework's activation factor.

    Memory is linear in that factor, except where the peak moves to another phase of the step or
    the device is nearly full.
    """
    shares = [
        np.interp(framework.activation_factor, ACTIVATION_FACTORS, one_hot)
        for one_hot in np.eye(len(ACTIVATION_FACTORS))
    ]
    return np.log(np.array(shares) @ table)
