"""All that a sweep may try: each model's legal recipes, as the rows of one belief."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.schema.model import Model
from autotune.schema.outcome import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import LAST_RESORTS_FIRST, LEARNING_FIELDS, Choice, Recipe, in_order
from autotune.search.surrogate import Forecast, Surrogate


@dataclass(frozen=True, kw_only=True)
class Candidate:
    row: int
    problem: Problem
    recipe: Recipe
    prediction: Prediction


class Candidates:
    def __init__(
        self, spaces: Sequence[tuple[Problem, Recipes]], belief: Surrogate, baseline: Recipe | None
    ) -> None:
        """The first space is the baseline's."""
        self.belief, self._spaces = belief, spaces
        self._starts = [0, *accumulate(len(recipes) for _, recipes in spaces)]
        self.users_row = (
            None if baseline is None else int(spaces[0][1].rows_with(baseline.values)[0])
        )

    def __len__(self) -> int:
        return self._starts[-1]

    def at(self, row: int, forecast: Forecast) -> Candidate:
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
        return self.rows_with(model, {field: getattr(recipe, field) for field in LEARNING_FIELDS})

    def rows_with(self, model: Model, values: Mapping[str, Choice]) -> Indices:
        found = (
            start + recipes.rows_with(values)
            for start, (problem, recipes) in zip(self._starts, self._spaces, strict=False)
            if problem.model == model
        )
        return np.concatenate([np.empty(0, np.intp), *found])

    @cached_property
    def emulated(self) -> list[Indices]:
        """The first model's rows of each format that is emulated."""
        problem, recipes = self._spaces[0]
        rows, mixes = recipes.distinct(("precision", "scaling"))
        return [
            np.flatnonzero(mixes == mix)
            for mix, row in enumerate(rows)
            if problem.emulates(recipes[row])
        ]

    @cached_property
    def unpriced(self) -> list[Indices]:
        """The first model's rows with each value of each of the user's switches."""
        recipes = self._spaces[0][1]
        switches = (
            (field, value)
            for field in recipes.extra_fields
            for value in in_order(recipes.values_of(field))
        )
        return [recipes.rows_with({field: value}) for field, value in switches]

    @property
    def varied(self) -> list[str]:
        """The fields in which they differ."""
        grid = self.belief.prior.grid
        return [field for field in grid.fields if len(grid.values_of(field)) > 1]

    @property
    def offload(self) -> bool:
        """Whether any of them does."""
        return any(recipes.values_of("offload") != {"none"} for _, recipes in self._spaces)

    def plainest(self, rows: Indices) -> int | None:
        """Of those that are of the first model."""
        among = self._plainest_first[np.isin(self._plainest_first, rows)]
        return int(among[0]) if len(among) else None

    @cached_property
    def _plainest_first(self) -> Indices:
        """By `Problem.intricacy`, for all recipes at once. The sort is stable, so the baseline's switches lead."""
        problem, recipes = self._spaces[0]
        keys = [
            recipes.map(field, partial(problem.complexity_of, field))
            for field in LAST_RESORTS_FIRST
        ]
        usual = problem.framework.default_recipe.values
        keys.append(sum(~recipes.have(field, value) for field, value in usual.items()))
        return np.lexsort([np.broadcast_to(key, len(recipes)) for key in reversed(keys)])
