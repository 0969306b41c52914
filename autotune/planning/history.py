"""`search.history`: read earlier measurements, and correct predictions with them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from autotune.inputs.machine.host import RANK_RUNTIME_BYTES
from autotune.inputs.tables.history import read_history
from autotune.inputs.tables.run_table import RunRow
from autotune.planning.measurements import observations_of, prior_of
from autotune.planning.predict import by_problem
from autotune.planning.ranking import Pricing
from autotune.priors.columns import Recipes
from autotune.priors.predict import PriorEstimates, estimate_recipes
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, Choice, Recipe, as_typed
from autotune.schema.request import Request
from autotune.schema.units import counted
from autotune.search.history import History, Runs, is_related, is_same
from autotune.search.prior import Prior

CHUNK = 50_000  # recipes at a time


def read_past(
    problem: Problem,
    paths: Sequence[str],
    note: Callable[[str], None],
    *,
    model_axes: Sequence[str] = (),
    own_table: Path | None = None,
    extra_axes: Mapping[str, Sequence[Choice]] | None = None,
) -> list[Runs]:
    """The measured runs that say something about this problem."""
    if not paths:
        return []
    rows, faults = read_history(paths, problem, own_table, note)
    if faults:
        note(
            f"Left out of search.history, in whole or in part: {counted(len(faults), 'row')}. {faults[0]}"
        )
    measured = [row for row in rows if row.fitted is not None or row.timed]
    related = [row for row in measured if is_related(row.problem, problem)]
    comparable = [row for row in related if row.emulated == _emulated(problem, row.recipe)]
    left_out = {
        "with no measurement": len(rows) - len(measured),
        "of unrelated hardware and frameworks": len(measured) - len(related),
        "of a format that only one of the two devices has": len(related) - len(comparable),
    }
    related = comparable
    same = sum(is_same(row.problem, problem) for row in related)
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in left_out.items() if count)
    note(
        f"search.history corrects the prior for {problem.cluster.label} with {counted(len(related), 'run')}, "
        f"{same:,} of this very problem." + f" Left out: {reasons}." * bool(reasons)
    )
    past = []
    for its_problem, places in by_problem(related).items():
        its = [_with_switches(related[place], extra_axes or {}) for place in places]
        prior = prior_of(its, model_axes)
        observations = observations_of(its, prior)
        if (
            its_problem.cluster.platform == "cpu" and not its_problem.framework.built_in
        ):  # a command's whole processes
            prior = prior.with_overhead(RANK_RUNTIME_BYTES)
        past.append(Runs(its_problem, prior, observations))
    return past


def _with_switches(row: RunRow, extra_axes: Mapping[str, Sequence[Choice]]) -> RunRow:
    """Null for one that the row does not state, or has at a value that is not searched now."""
    stated = dict(row.switches)
    extra = tuple(
        (
            name,
            {as_typed(value).lower(): value for value in values}.get(
                stated.get(EXTRA_PREFIX + name.lower(), "")
            ),
        )
        for name, values in extra_axes.items()
    )
    return replace(row, recipe=replace(row.recipe, extra=extra))


def _emulated(problem: Problem, recipe: Recipe) -> bool:
    return problem.framework.built_in and problem.cluster.emulates(recipe.precision, recipe.scaling)


def pricing(request: Request, note: Callable[[str], None]) -> Pricing:
    """`price`, corrected by the request's history if it has one."""
    past = read_past(request.problem, request.search.history, note)

    def corrected(problem: Problem, recipes: Recipes) -> PriorEstimates:
        estimates, history = estimate_recipes(problem, recipes), History([problem], recipes, past)
        chunks = np.array_split(np.arange(len(recipes)), -(-len(recipes) // CHUNK))
        forecasts = [
            history.belief(Prior.of(problem, recipes.take(rows))).forecast() for rows in chunks
        ]
        speed, peak_bytes, fits = (
            np.concatenate([getattr(each, name) for each in forecasts])
            for name in ("speed", "peak_bytes", "fit_probability")
        )
        return replace(
            estimates,
            step_time_s=problem.step_time_s(speed),
            reserved_bytes=peak_bytes,
            fullness=estimates.fullness * peak_bytes / estimates.reserved_bytes,
            fit_probability=fits,
        )

    return corrected if past else estimate_recipes
