"""Read the earlier measurements in `search.history`, and correct predictions with them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from autotune.inputs.machine.host import RANK_RUNTIME_BYTES
from autotune.inputs.tables.history import read_history
from autotune.inputs.tables.run_row import RunRow
from autotune.planning.measurements import observations_of, prior_of
from autotune.planning.predict import by_problem
from autotune.planning.ranking import Estimator
from autotune.priors.columns import Recipes
from autotune.priors.predict import PriorEstimates, estimate_recipes
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, Choice, Recipe, as_typed
from autotune.schema.request import Request
from autotune.schema.units import counted
from autotune.search.history import History, Runs, is_related, is_same
from autotune.search.prior import Prior

RECIPES_AT_A_TIME = 50_000


def estimator_for(request: Request, note: Callable[[str], None]) -> Estimator:
    """Return the prior, corrected by the request's history if it has one."""
    past = read_past(request.problem, request.search.history, note)
    return partial(_corrected_estimates, past) if past else estimate_recipes


def read_past(
    problem: Problem,
    paths: Sequence[str],
    note: Callable[[str], None],
    *,
    model_axes: Sequence[str] = (),
    own_table: Path | None = None,
    extra_axes: Mapping[str, Sequence[Choice]] | None = None,
) -> list[Runs]:
    """Return the measured runs that say something about this problem, grouped by their own."""
    if not paths:
        return []
    rows, faults = read_history(paths, problem, own_table, note)
    if faults:
        count = counted(len(faults), "row")
        note(f"Left out of search.history, in whole or in part: {count}. {faults[0]}")
    usable = _usable_rows(rows, problem, note)

    past = []
    for past_problem, indices in by_problem(usable):
        runs = [_with_switches(usable[index], extra_axes or {}) for index in indices]
        prior = prior_of(runs, model_axes)
        observations = observations_of(runs, prior)
        if past_problem.cluster.platform == "cpu" and not past_problem.framework.built_in:
            # On a CPU, the peak of a command is that of its whole process.
            prior = prior.with_overhead(RANK_RUNTIME_BYTES)
        past.append(Runs(past_problem, prior, observations))
    return past


def _usable_rows(
    rows: Sequence[RunRow], problem: Problem, note: Callable[[str], None]
) -> list[RunRow]:
    """Return the rows that can correct this problem's prior, and note why the others cannot."""
    measured = [row for row in rows if row.fitted is not None or row.timed]
    related = [row for row in measured if is_related(row.problem, problem)]
    usable = [row for row in related if row.emulated == _emulated(problem, row.recipe)]

    same = sum(is_same(row.problem, problem) for row in usable)
    message = (
        f"search.history corrects the prior for {problem.cluster.label} with "
        f"{counted(len(usable), 'run')}, {same:,} of this very problem."
    )
    left_out = {
        "with no measurement": len(rows) - len(measured),
        "of unrelated hardware and frameworks": len(measured) - len(related),
        "of a format that only one of the two devices has": len(related) - len(usable),
    }
    reasons = [f"{count:,} {reason}" for reason, count in left_out.items() if count]
    if reasons:
        message += f" Left out: {', '.join(reasons)}."
    note(message)
    return usable


def _with_switches(row: RunRow, extra_axes: Mapping[str, Sequence[Choice]]) -> RunRow:
    """Return the row with its value of each searched switch in its recipe.

    A switch is null if the row does not state it, or has a value that is not searched.
    """
    stated = dict(row.switches)
    extra = []
    for name, values in extra_axes.items():
        by_spelling = {as_typed(value).lower(): value for value in values}
        spelling = stated.get(EXTRA_PREFIX + name.lower(), "")
        extra.append((name, by_spelling.get(spelling)))
    return replace(row, recipe=replace(row.recipe, extra=tuple(extra)))


def _emulated(problem: Problem, recipe: Recipe) -> bool:
    return problem.framework.built_in and problem.cluster.emulates(recipe.precision, recipe.scaling)


def _corrected_estimates(past: list[Runs], problem: Problem, recipes: Recipes) -> PriorEstimates:
    estimates = estimate_recipes(problem, recipes)
    history = History([problem], recipes, past)
    chunks = np.array_split(np.arange(len(recipes)), math.ceil(len(recipes) / RECIPES_AT_A_TIME))
    priors = (Prior.of(problem, recipes.take(rows)) for rows in chunks)
    forecasts = [history.surrogate_for(prior).forecast() for prior in priors]

    speed = np.concatenate([forecast.speed for forecast in forecasts])
    peak_bytes = np.concatenate([forecast.peak_bytes for forecast in forecasts])
    return replace(
        estimates,
        step_time_s=problem.step_time_s(speed),
        reserved_bytes=peak_bytes,
        memory_use=estimates.memory_use * peak_bytes / estimates.reserved_bytes,
        fit_probability=np.concatenate([forecast.fit_probability for forecast in forecasts]),
    )
