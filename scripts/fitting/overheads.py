"""Fit a framework's overheads to runs, in log space, with a robust loss and a pull towards where the fit starts."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from statistics import NormalDist

import numpy as np
from scipy.optimize import minimize

from autotune.inputs.tables.run_row import RunRow
from autotune.planning.predict import PredictedRow, by_problem, predict_rows
from autotune.priors.columns import Column, Recipes, Tally
from autotune.priors.layouts import Layouts
from autotune.priors.stages import telling_stages
from autotune.priors.time.step import Work, step_time, step_work
from autotune.priors.uncertainty import INTERVAL
from autotune.schema.framework import OVERHEADS, Framework
from fitting.runs import Run, with_framework

TIME_OVERHEADS = tuple(name for name in OVERHEADS if name != "activation_factor")
NOISE = 0.05  # between days or releases; a residual beyond it counts in proportion, not squared
INDEPENDENT_RUNS = (
    30  # a table's rows share one cluster and one release, so more than these add no weight
)
# How far, in log space, an overhead is expected to be from where the fit starts.
SPREADS = dict.fromkeys(OVERHEADS, 0.5) | {
    "kernel_factor": 0.2,
    "launch_us": 0.25,
    "activation_factor": 0.1,
}
ACTIVATION_FACTORS = np.array([0.6, 1.0, 1.3, 2.0])


class Evidence:
    """Runs with their physics worked out once, so that any overheads are quick to try."""

    def __init__(self, runs: Sequence[Run], *, as_generic: bool) -> None:
        def rows(some: Sequence[Run]) -> list[RunRow]:
            return [run.as_generic if as_generic else run.row for run in some]

        stated = [run for run in runs if run.is_stated]
        self.timed = [run for run in stated if run.row.tokens_per_s_per_device]
        self._work = _stacked_work(rows(self.timed))
        self._step_time_s = np.array(
            [
                row.problem.tokens_per_s_per_device(row.tokens_per_s_per_device)
                for row in rows(self.timed)
            ]
        )

        self.sized = [run for run in stated if run.row.reserved_bytes or run.row.allocated_bytes]
        grid = [_priced_at(factor, rows(self.sized)) for factor in ACTIVATION_FACTORS]
        self._memory_ratios = np.array([[each.memory_ratio for each in priced] for priced in grid])
        self._doubt = np.array(
            [each.memory_error / each.row.problem.framework.memory_error for each in grid[1]]
        )

        # A run that reports no memory still says that it fitted.
        self._unsized = [
            run for run in stated if not (run.row.reserved_bytes or run.row.allocated_bytes)
        ]
        grid = [_priced_at(factor, rows(self._unsized)) for factor in ACTIVATION_FACTORS]
        self._fullness = np.array([[each.fullness for each in priced] for priced in grid])

    def speed_errors(self, framework: Framework) -> Column:
        """log(predicted / measured)."""
        return np.log(self._step_time_s / step_time(self._work, framework).total)

    def scaled_memory_errors(self, framework: Framework) -> Column:
        """The same, on the scale of `Framework.memory_error`."""
        return _log_between(self._memory_ratios, framework) / self._doubt

    def fit(self, start: Framework, keep: Callable[[Run], bool]) -> Framework:
        fitted = _fit(start, TIME_OVERHEADS, self.speed_errors, weights(self.timed, keep))
        if not any(map(keep, self.sized)):
            return fitted  # runs that fitted can only ever lower the factor

        def memory_errors(framework: Framework) -> Column:
            overflows = np.maximum(0, _log_between(self._fullness, framework))
            return np.concatenate([_log_between(self._memory_ratios, framework), overflows])

        return _fit(
            fitted,
            ("activation_factor",),
            memory_errors,
            weights([*self.sized, *self._unsized], keep),
        )


def weights(runs: Sequence[Run], keep: Callable[[Run], bool]) -> Column:
    sizes = Counter(run.table for run in runs)
    return np.array([keep(run) * min(1, INDEPENDENT_RUNS / sizes[run.table]) for run in runs])


def spread(errors: Column, weight: Column) -> float:
    """The standard deviation whose interval covers as much of these errors as it claims."""
    size = np.quantile(np.abs(errors), INTERVAL, weights=weight, method="inverted_cdf")
    return float(size / NormalDist().inv_cdf(0.5 + INTERVAL / 2))


def _fit(
    start: Framework, names: Sequence[str], errors: Callable[[Framework], Column], weight: Column
) -> Framework:
    if not weight.any():
        return start
    origin, spreads = (
        np.log([getattr(start, name) for name in names]),
        np.array([SPREADS[name] for name in names]),
    )

    def at(logs: Column) -> Framework:
        return replace(start, **dict(zip(names, np.exp(logs).tolist(), strict=True)))

    def loss(logs: Column) -> float:
        misfit = weight @ np.sqrt(1 + (errors(at(logs)) / NOISE) ** 2)
        return float(misfit / 2 + np.sum(((logs - origin) / spreads) ** 2) / 2)

    bounds = [(None, 0) if name == "exposed_share" else (None, None) for name in names]
    return at(minimize(loss, origin, method="L-BFGS-B", bounds=bounds).x)


def _priced_at(factor: float, rows: Sequence[RunRow]) -> list[PredictedRow]:
    scaled = {
        each: replace(each, activation_factor=factor)
        for each in {row.problem.framework for row in rows}
    }
    return predict_rows([with_framework(row, scaled[row.problem.framework]) for row in rows])


def _log_between(grid: Column, framework: Framework) -> Column:
    """Memory is linear in the activation factor, but for where the fullest moment changes or room runs short."""
    units = np.eye(len(ACTIVATION_FACTORS))
    return np.log(
        np.array(
            [np.interp(framework.activation_factor, ACTIVATION_FACTORS, unit) for unit in units]
        )
        @ grid
    )


def _stacked_work(rows: Sequence[RunRow]) -> Work:
    stacked = {
        field.name: Tally() if field.type is Tally else np.zeros(len(rows))
        for field in fields(Work)
    }
    for problem, places in by_problem(rows).items():
        layouts = Layouts(problem, Recipes.of([rows[place].recipe for place in places]))
        for name, value in vars(step_work(layouts, telling_stages(layouts))).items():
            if isinstance(value, Tally):
                for category, part in value.items():
                    stacked[name].setdefault(category, np.zeros(len(rows)))[places] = part
            else:
                stacked[name][places] = value
    return Work(**stacked)
