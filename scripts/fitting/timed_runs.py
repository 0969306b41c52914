"""Fit the time model's coefficients to timed runs, in log space and with a robust loss."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import cast

import numpy as np

from autotune.inputs.tables.run_row import RunRow
from autotune.priors.columns import Column, Tally
from autotune.priors.time.step import step_time
from autotune.priors.time.work import StepWork
from autotune.schema.framework import Framework
from fitting.coefficients import (
    ALL,
    DEVICE_STARTS,
    PROFILE_STARTS,
    QUANTITIES,
    Coefficient,
    Group,
    coefficients_of,
    device_starts,
    framework_groups,
    generation_group,
    profile_starts,
    quantity,
)
from fitting.runs import table_weights
from fitting.stacked_work import stacked_work

# The noise between days or releases. A residual beyond it counts in proportion, and not squared.
NOISE = 0.05
# Every table counts as so many independent runs, however many rows it has.
RUNS_PER_TABLE = 15
# A coefficient is kept only if the runs narrow its spread to this share or less.
IDENTIFIED_SPREAD = 0.8
GAUSS_NEWTON_STEPS = 9
DIFFERENCE_STEP = 1e-3
PROBE_SLOWDOWN = 1.2

Offsets = dict[str, Column]
"""For each quantity, the sum of the coefficients that apply to each run."""


class TimedRuns:
    """Runs with their physics worked out once, so that any coefficients are quick to try."""

    def __init__(self, rows: Sequence[RunRow], tables: Sequence[str]) -> None:
        self.rows = rows
        self.tables = np.array(tables)
        self._step_s = np.array([_measured_step_s(row) for row in rows])
        starts = [
            profile_starts(row.problem.framework) | device_starts(row.problem.cluster)
            for row in rows
        ]
        self._starts = {name: np.array([own[name] for own in starts]) for name in QUANTITIES}
        self._work = _work_at_start(rows)
        # Time is nearly linear in the inverse of each share, so two points give the line.
        self._changes = {
            name: _plus(_work_at_start(rows, slowed=name), self._work, -1) for name in DEVICE_STARTS
        }
        groups = [
            {*_groups_of(row), Group("table", table)}
            for row, table in zip(rows, tables, strict=True)
        ]
        self._members = {
            group: np.array([group in own for own in groups], float)
            for group in sorted(set().union(*groups))
        }

    def fit(self, left_out: Collection[str]) -> dict[Coefficient, float]:
        """Return the coefficients that the other tables identify, but none of a single table."""
        is_used = ~np.isin(self.tables, list(left_out))
        weights = RUNS_PER_TABLE * table_weights(self.tables.tolist()) * is_used
        groups = [group for group, members in self._members.items() if members @ weights]
        candidates = coefficients_of(groups)
        values, spreads = self._solve(dict.fromkeys(candidates, 0.0), weights)
        kept = {
            coefficient: value
            for coefficient, value, spread in zip(candidates, values, spreads, strict=True)
            if coefficient.group.kind == "table" or spread <= IDENTIFIED_SPREAD * coefficient.spread
        }
        values, _ = self._solve(kept, weights)
        fitted = zip(kept, values.tolist(), strict=True)
        return {key: value for key, value in fitted if key.group.kind != "table"}

    def seconds(self, values: Mapping[Coefficient, float]) -> Tally:
        """Return where each run's step is predicted to go."""
        designs = self._designs(list(values))
        return self._seconds(_offsets(designs, np.array(list(values.values()))))

    def residuals(self, seconds: Tally) -> Column:
        """Return log(predicted / measured) for each run's step time."""
        return np.log(seconds.total / self._step_s)

    def _solve(self, starts: Mapping[Coefficient, float], weights: Column) -> tuple[Column, Column]:
        """Return the most probable coefficients, with the standard deviation of each."""
        coefficients = list(starts)
        designs = self._designs(coefficients)
        precisions = np.array([coefficient.spread**-2 for coefficient in coefficients])
        values = np.array(list(starts.values()))
        for _ in range(GAUSS_NEWTON_STEPS):
            offsets = _offsets(designs, values)
            residuals = self.residuals(self._seconds(offsets))
            # A run depends on the coefficients only through its few quantities.
            jacobian = np.zeros((len(self.rows), len(coefficients)))
            for name, design in designs.items():
                moved = self._seconds(offsets | {name: offsets[name] + DIFFERENCE_STEP})
                slopes = (self.residuals(moved) - residuals) / DIFFERENCE_STEP
                jacobian += slopes[:, None] * design
            weighted = jacobian.T * (weights / (NOISE * np.hypot(NOISE, residuals)))
            hessian = weighted @ jacobian + np.diag(precisions)
            values = values - np.linalg.solve(hessian, weighted @ residuals + precisions * values)
        return values, np.sqrt(np.diag(np.linalg.inv(hessian)))

    def _designs(self, coefficients: Sequence[Coefficient]) -> dict[str, Column]:
        """Return, for each quantity, which coefficients move it in which runs."""
        designs = {name: np.zeros((len(self.rows), len(coefficients))) for name in QUANTITIES}
        for place, coefficient in enumerate(coefficients):
            for name in coefficient.quantities:
                designs[name][:, place] = self._members[coefficient.group]
        return designs

    def _seconds(self, offsets: Offsets) -> Tally:
        figures = {
            name: quantity(name, start, offsets[name]) for name, start in self._starts.items()
        }
        work = self._work
        for name, change in self._changes.items():
            distance = (self._starts[name] / figures[name] - 1) / (PROBE_SLOWDOWN - 1)
            work = _plus(work, change, distance)
        # The time model reads only these from a profile, and takes a column as well as a number.
        overheads = SimpleNamespace(**{name: figures[name] for name in PROFILE_STARTS})
        return step_time(work, cast(Framework, overheads))


def _groups_of(row: RunRow) -> list[Group]:
    problem = row.problem
    return [ALL, generation_group(problem.cluster), *framework_groups(problem.framework)]


def _plus(work: StepWork, other: StepWork, times: Column) -> StepWork:
    """Return the work, with a multiple of the other's added to all that a device's shares move."""
    pairs = zip(work.unit_costs, other.unit_costs, strict=True)
    return replace(
        work,
        unit_costs=[cost + added * times for cost, added in pairs],
        dp_s=work.dp_s + other.dp_s * times,
        send_s=work.send_s + other.send_s * times,
    )


def _offsets(designs: Mapping[str, Column], values: Column) -> Offsets:
    return {name: design @ values for name, design in designs.items()}


def _work_at_start(rows: Sequence[RunRow], slowed: str | None = None) -> StepWork:
    """Return the runs' work at the devices' starting shares, of which one may be lowered."""
    changed = []
    for row in rows:
        shares = device_starts(row.problem.cluster)
        if slowed:
            shares[slowed] /= PROBE_SLOWDOWN
        cluster = row.problem.cluster.with_rates(shares)
        changed.append(replace(row, problem=replace(row.problem, cluster=cluster)))
    return stacked_work(changed)


def _measured_step_s(row: RunRow) -> float:
    assert row.tokens_per_s_per_device
    return float(row.problem.step_time_s(row.tokens_per_s_per_device))
