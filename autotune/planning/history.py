"""Read the earlier measurements in `search.history`, and correct predictions with them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from autotune.frameworks.legality import completed
from autotune.inputs.history.records import Subject
from autotune.inputs.machine.host import RANK_RUNTIME_BYTES
from autotune.inputs.tables.run_row import RunRow
from autotune.planning.correction import Basis, CorrectedEstimates
from autotune.planning.measurements import observations_of, prior_of
from autotune.planning.predict import by_problem, predict_as_read, predict_rows
from autotune.planning.ranking import Estimator
from autotune.priors.columns import Column, Recipes
from autotune.priors.predict import PriorEstimates, estimate_recipes
from autotune.schema.comparable import emulates_technique
from autotune.schema.lesson import Lesson
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, Choice, Recipe, as_typed
from autotune.schema.request import Request
from autotune.schema.units import counted
from autotune.search.history import History, Runs, is_related, is_same
from autotune.search.lessons import FEWEST_RUNS, lessons_of
from autotune.search.prior import Prior
from autotune.search.surrogate import Forecast
from autotune.storage.history.read import read_history

RECIPES_AT_A_TIME = 50_000
# A run that is this many times faster or slower than predicted may have a figure in the wrong unit.
SUSPECT_FACTOR = 10
PEAK_COLUMNS = (
    *("allocated_bytes", "first_stage_allocated_bytes", "last_stage_allocated_bytes"),
    *("reserved_bytes", "first_stage_reserved_bytes", "last_stage_reserved_bytes"),
    "memory_use",
)


class Corrector:
    """A corrector estimates the recipes of any problem, given some earlier runs."""

    def __init__(self, rows: Sequence[RunRow]) -> None:
        self._rows = [row for row in rows if row.is_measured]
        self._past_by_rows: dict[tuple[int, ...], tuple[list[Runs], Basis]] = {}
        # A plan estimates one problem's recipes in many rounds.
        self._history_for = lru_cache(maxsize=2)(self._learn)

    def lessons(self, problem: Problem, recipe: Recipe) -> tuple[Lesson, ...]:
        """Return what the runs say of the problem's cluster and framework. Any recipe will do."""
        _, basis = self._past_for(problem)
        if basis.runs < FEWEST_RUNS:
            return ()
        prior = Prior.of(problem, Recipes.of([recipe]))
        return lessons_of(problem, self._history_for(problem).surrogate_for(prior))

    def estimate(
        self, problem: Problem, recipes: Recipes, lessons: tuple[Lesson, ...] = ()
    ) -> PriorEstimates:
        """Return the prior's estimates, corrected if any of the runs bears on the problem."""
        estimates = estimate_recipes(problem, recipes)
        past, basis = self._past_for(problem)
        if not past:
            return estimates
        forecasts = self._forecast(problem, recipes)

        def joined(name: str) -> Column:
            return np.concatenate([getattr(forecast, name) for forecast in forecasts])

        # Only one kind of peak is learned, and the others keep their ratio to it.
        memory_factor = joined("peak_bytes") / estimates.reserved_bytes
        peaks = {name: getattr(estimates, name) * memory_factor for name in PEAK_COLUMNS}
        step_time_s = problem.step_time_s(joined("speed"))
        corrected = {
            "step_time_s": step_time_s,
            "speed_factor": estimates.step_time_s / step_time_s,
            "speed_error": joined("speed_error"),
            "memory_error": joined("memory_error"),
            "fit_probability": joined("fit_probability"),
            "basis": replace(basis, lessons=lessons),
        }
        return CorrectedEstimates(**(vars(estimates) | peaks | corrected))

    def _forecast(self, problem: Problem, recipes: Recipes) -> list[Forecast]:
        """Return the forecasts of the recipes, in parts that are small enough to hold."""
        history = self._history_for(problem)
        count = len(recipes)
        chunks = np.array_split(np.arange(count), math.ceil(count / RECIPES_AT_A_TIME))
        priors = (Prior.of(problem, recipes.take(rows)) for rows in chunks)
        return [history.surrogate_for(prior).forecast() for prior in priors]

    def _learn(self, problem: Problem) -> History:
        past, _ = self._past_for(problem)
        return History([problem], past)

    def _past_for(self, problem: Problem) -> tuple[list[Runs], Basis]:
        usable = tuple(index for index, row in enumerate(self._rows) if _bears_on(row, problem))
        if usable not in self._past_by_rows:
            rows = [self._rows[index] for index in usable]
            self._past_by_rows[usable] = _grouped(rows), Basis.of(rows)
        return self._past_by_rows[usable]


def estimator_for(
    request: Request, note: Callable[[str], None], compared: Sequence[Problem] = ()
) -> Estimator:
    """Return the prior, corrected by the request's history if it has one.

    A log is never taken to share with the request what differs among the `compared` problems.
    """
    subject = Subject.of(request.problem, request.baseline, compared)
    rows = _read_usable_rows(request.problem, subject, request.search.history, note)
    if not rows:
        return estimate_recipes
    corrector = Corrector(rows)
    lessons = corrector.lessons(request.problem, completed(request.problem, {}))
    if lessons:
        note(describe_lessons(request.problem, lessons))
    return partial(corrector.estimate, lessons=lessons)


def describe_lessons(problem: Problem, lessons: Sequence[Lesson]) -> str:
    """Return the note that says what a history has shown of a problem's cluster and framework."""
    sentences = "; ".join(lesson.sentence for lesson in lessons)
    return f"search.history shows that on {problem.cluster.label}, {sentences}."


def note_suspect_runs(rows: Sequence[RunRow], note: Callable[[str], None]) -> None:
    """Tell the user of any runs whose speed is too far from the prior's to be believed."""
    suspects = [
        predicted
        for predicted in predict_as_read([row for row in rows if row.timed])
        if not 1 / SUSPECT_FACTOR < (predicted.speed_ratio or 1) < SUSPECT_FACTOR
    ]
    if not suspects:
        return
    first = suspects[0]
    note(
        f"search.history has {counted(len(suspects), 'run')} over {SUSPECT_FACTOR}x faster or "
        f"slower than predicted. The first has {first.row.tokens_per_s_per_device:,.1f} "
        f"tokens/s/device, where {first.tokens_per_s_per_device:,.1f} are predicted. "
        "Check its units, its global batch and its number of devices."
    )


def read_past(
    problem: Problem,
    paths: Sequence[str],
    note: Callable[[str], None],
    *,
    baseline: Recipe | None = None,
    model_axes: Sequence[str] = (),
    own_table: Path | None = None,
    extra_axes: Mapping[str, Sequence[Choice]] | None = None,
) -> list[Runs]:
    """Return the measured runs that say something about this problem, grouped by their own."""
    rows = _read_usable_rows(problem, Subject.of(problem, baseline), paths, note, own_table)
    return _grouped(rows, model_axes, extra_axes)


def likeliest_runs(rows: Sequence[RunRow]) -> list[RunRow]:
    """Return each row as `predict` reads it, so that the errors learned are of that reading.

    That reading favours settings that fit. So a run that did not fit stays as it is written.
    """
    return [
        row if row.fitted is False else predicted.row
        for row, predicted in zip(rows, predict_rows(rows), strict=True)
    ]


def _grouped(
    rows: Sequence[RunRow],
    model_axes: Sequence[str] = (),
    extra_axes: Mapping[str, Sequence[Choice]] | None = None,
) -> list[Runs]:
    """Return the runs of each problem, with the prior's estimates of them."""
    past = []
    for problem, indices in by_problem(rows):
        runs = [_with_switches(rows[index], extra_axes or {}) for index in indices]
        prior = prior_of(runs, model_axes)
        observations = observations_of(runs, prior)
        if problem.cluster.platform == "cpu" and not problem.framework.built_in:
            # On a CPU, the peak of a command is that of its whole process.
            prior = prior.with_overhead(RANK_RUNTIME_BYTES)
        past.append(Runs(prior=prior, observations=observations, problem=problem))
    return past


def _read_usable_rows(
    problem: Problem,
    subject: Subject,
    paths: Sequence[str],
    note: Callable[[str], None],
    own_table: Path | None = None,
) -> list[RunRow]:
    """Return the rows that can correct this problem's prior, and note why the others cannot."""
    if not paths:
        return []
    rows = read_history(paths, subject, own_table, note)
    measured = [row for row in rows if row.is_measured]
    related = [row for row in measured if is_related(row.problem, problem)]
    usable = [row for row in related if _bears_on(row, problem)]
    emulated = sum(map(_has_an_emulated_technique, related))

    same = sum(is_same(row.problem, problem) for row in usable)
    message = (
        f"search.history corrects the prior for {problem.cluster.label} with "
        f"{counted(len(usable), 'run')}, {same:,} of this very problem."
    )
    left_out = {
        "with no measurement": len(rows) - len(measured),
        "of unrelated hardware and frameworks": len(measured) - len(related),
        "of an emulated technique": emulated,
        "of a format that only one of the two devices has": len(related) - emulated - len(usable),
    }
    reasons = [f"{count:,} {reason}" for reason, count in left_out.items() if count]
    if reasons:
        message += f" Left out: {', '.join(reasons)}."
    note(message)
    note_suspect_runs(usable, note)
    # The problem settles the framework's release and the machine, so only the recipe is guessed.
    return [
        replace(row, recipe=likeliest.recipe)
        for row, likeliest in zip(usable, likeliest_runs(usable), strict=True)
    ]


def _bears_on(row: RunRow, problem: Problem) -> bool:
    """Return whether a measured run can correct this problem's prior."""
    if _has_an_emulated_technique(row):
        return False
    return is_related(row.problem, problem) and row.emulated == _emulated(problem, row.recipe)


def _has_an_emulated_technique(row: RunRow) -> bool:
    technique = row.recipe.technique
    return technique is not None and (row.emulated or emulates_technique(row.problem, technique))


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
