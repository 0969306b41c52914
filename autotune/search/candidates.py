"""The candidates are all that a sweep may try: each model's legal recipes."""

from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.schema.comparable import speed_groups
from autotune.schema.lossy_choices import lossy_technique
from autotune.schema.model import Model
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import LAST_RESORTS_FIRST, LEARNING_FIELDS, Choice, Recipe, in_order
from autotune.search.surrogate import Forecast, Surrogate


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A candidate is one recipe for one problem, with what it is expected to give."""

    row: int
    problem: Problem
    recipe: Recipe
    prediction: Prediction


class Candidates:
    """These are the recipes of one or more problems, numbered as the rows of one surrogate.

    The first problem is the baseline's.
    """

    def __init__(
        self,
        spaces: Sequence[tuple[Problem, Recipes]],
        surrogate: Surrogate,
        baseline: Recipe | None,
        estimated_switches: Collection[tuple[str, Choice]] = (),
    ) -> None:
        """`estimated_switches` has the field and value of each switch that the prior knows."""
        self.surrogate = surrogate
        self._estimated_switches = estimated_switches
        self._spaces = spaces
        self._first_problem, self._first_recipes = spaces[0]
        self._starts = [0, *accumulate(len(recipes) for _, recipes in spaces)]
        self.users_row: int | None = None
        if baseline is not None:
            self.users_row = int(self._first_recipes.rows_with(baseline.values)[0])

    def __len__(self) -> int:
        return self._starts[-1]

    def at(self, row: int, forecast: Forecast) -> Candidate:
        """Return the candidate in this row, with the forecast as its prediction."""
        index = bisect_right(self._starts, row) - 1
        problem, recipes = self._spaces[index]
        speed = float(forecast.speed[row])
        prediction = Prediction(
            step_time_s=problem.step_time_s(speed),
            tokens_per_s_per_device=speed,
            peak_bytes=round(forecast.peak_bytes[row]),
            fit_probability=float(forecast.fit_probability[row]),
        )
        return Candidate(
            row=row,
            problem=problem,
            recipe=recipes[row - self._starts[index]],
            prediction=prediction,
        )

    def rows_that_learn_as(self, model: Model, recipe: Recipe) -> Indices:
        """Return the model's rows that share the recipe's lossy choices."""
        values = {field: getattr(recipe, field) for field in LEARNING_FIELDS}
        problem = self._first_problem
        found = [
            self.rows_with(model, values | {"technique": name})
            for name in (None, *(plugin.name for plugin in problem.plugins))
            if lossy_technique(replace(recipe, technique=name), problem)
            == lossy_technique(recipe, problem)
        ]
        return np.concatenate(found)

    def rows_with(self, model: Model, values: Mapping[str, Choice]) -> Indices:
        """Return the model's rows that have these values."""
        found = [
            start + recipes.rows_with(values)
            for start, (problem, recipes) in zip(self._starts, self._spaces, strict=False)
            if problem.model == model
        ]
        return np.concatenate([np.empty(0, np.intp), *found])

    @cached_property
    def emulated(self) -> list[Indices]:
        """The first problem's rows in an emulated format, as one group for each format."""
        recipes = self._first_recipes
        examples, format_of_row = recipes.distinct(("precision", "scaling"))
        return [
            np.flatnonzero(format_of_row == index)
            for index, row in enumerate(examples)
            if self._first_problem.emulates(recipes[row])
        ]

    @cached_property
    def set_apart(self) -> list[Indices]:
        """The rows of each technique whose speed does not compare with the other candidates'."""
        grid = self.surrogate.prior.grid
        _, *others = speed_groups(self._first_problem, grid.values_of("technique"))
        return [grid.rows_with({"technique": name}) for [name] in others]

    def ranked(self, rows: Indices) -> Indices:
        """Return those of the rows that are not set apart."""
        for apart in self.set_apart:
            rows = rows[~np.isin(rows, apart)]
        return rows

    @cached_property
    def by_unknown_switch(self) -> list[Indices]:
        """The first problem's rows, as one group for each switch's value that the prior lacks."""
        recipes = self._first_recipes
        return [
            recipes.rows_with({field: value})
            for field in recipes.extra_fields
            for value in in_order(recipes.values_of(field))
            if (field, value) not in self._estimated_switches
        ]

    @property
    def recipes(self) -> Recipes:
        """The first problem's recipes."""
        return self._first_recipes

    @property
    def varied(self) -> list[str]:
        """The fields in which the candidates differ."""
        grid = self.surrogate.prior.grid
        return [field for field in grid.fields if len(grid.values_of(field)) > 1]

    @property
    def offload(self) -> bool:
        """Whether any candidate offloads."""
        return any(recipes.values_of("offload") != {"none"} for _, recipes in self._spaces)

    def simplest(self, rows: Indices) -> int | None:
        """Return the simplest of the first problem's ranked rows, or None if there is none."""
        rows = self.ranked(rows)
        ordered = self._rows_by_complexity[np.isin(self._rows_by_complexity, rows)]
        return int(ordered[0]) if len(ordered) else None

    @cached_property
    def _rows_by_complexity(self) -> Indices:
        """The first problem's rows, sorted as by `Problem.complexity`, but all at once.

        The sort is stable, so the baseline's switches come first.
        """
        problem = self._first_problem
        recipes = self._first_recipes
        keys = [
            recipes.map(field, partial(problem.complexity_of, field))
            for field in LAST_RESORTS_FIRST
        ]
        defaults = problem.framework.default_recipe.values
        changed_fields = sum(~recipes.have(field, value) for field, value in defaults.items())
        keys.append(changed_fields)
        return np.lexsort([np.broadcast_to(key, len(recipes)) for key in reversed(keys)])
