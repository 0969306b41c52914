"""List every legal recipe with its estimate, and put them in order."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import numpy as np

from autotune.priors.columns import Indices, Recipes
from autotune.priors.predict import PriorEstimates, estimate_recipes
from autotune.priors.uncertainty import SAFE
from autotune.rules.recipes import RULES
from autotune.schema.errors import BadInput
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Choice, Recipe, fields_that
from autotune.schema.request import Request
from autotune.search.space import Space, legal_space

Estimator = Callable[[Problem, Recipes], PriorEstimates]
"""A function that estimates many recipes at once: the prior, or the prior with a history."""

LOW_MEMORY_FIELDS = fields_that(lambda declared: declared.searched_when_memory_is_short)
NO_OFFLOAD: Axes = {"offload": ("none",)}


@dataclass(frozen=True)
class Ranking:
    """Recipes and their estimates, row for row."""

    problem: Problem
    recipes: Recipes
    estimates: PriorEstimates
    notes: tuple[str, ...] = ()
    estimator: Estimator = estimate_recipes

    def with_recipes(self, problem: Problem, recipes: Recipes) -> "Ranking":
        """Return a ranking of other recipes, by the same estimator."""
        return Ranking(problem, recipes, self.estimator(problem, recipes), (), self.estimator)

    def fastest_first(self, min_fit_probability: float) -> Indices:
        """Return the rows that are likely enough to fit. Less memory breaks a tie in speed."""
        rows = self._fitting(min_fit_probability)
        step_time_s = self.estimates.step_time_s[rows].round(9)
        return rows[np.lexsort((self.estimates.memory_use[rows], step_time_s))]

    def pareto_front(self, min_fit_probability: float) -> Indices:
        """Return the rows that should fit and need less memory than every faster one."""
        rows = self.fastest_first(min_fit_probability)
        least_bytes = np.minimum.accumulate(self.estimates.reserved_bytes[rows])
        return rows[np.diff(least_bytes, prepend=np.inf) < 0]

    def best(self, min_fit_probability: float) -> Recipe | None:
        """Return the fastest recipe that is likely enough to fit, if there is one."""
        rows = self._fitting(min_fit_probability)
        if not len(rows):
            return None
        return self.recipes[rows[np.argmin(self.estimates.step_time_s[rows])]]

    def _fitting(self, min_fit_probability: float) -> Indices:
        return np.flatnonzero(self.estimates.fit_probability >= min_fit_probability)


@dataclass(frozen=True, kw_only=True)
class Ranker:
    """Ranks recipes under the legality rules of whatever is to run them."""

    for_trials: bool = False
    """Trials are to run them, so their trainer's limits apply."""
    own_command: bool = False
    """The user's command is to run them, and its release may have other limits than ours."""

    @classmethod
    def for_plan(cls, request: Request) -> Self:
        """Return the ranker for a command that runs nothing."""
        return cls(own_command=request.trainer.capabilities.runs_own_command)

    @classmethod
    def for_sweep(cls, request: Request) -> Self:
        """Return the ranker for a command that runs trials."""
        own_command = request.trainer.capabilities.runs_own_command
        return cls(for_trials=not own_command, own_command=own_command)

    def space(self, problem: Problem, axes: Axes) -> Space:
        """Return the legal recipes on these axes. Raise BadInput if there is none."""
        return legal_space(problem, axes, for_trials=self.for_trials, own_command=self.own_command)

    def rank(
        self,
        problem: Problem,
        axes: Axes,
        min_fit_probability: float,
        estimator: Estimator = estimate_recipes,
    ) -> Ranking:
        """Return the legal recipes with their estimates. Raise BadInput if there is none.

        `offload=auto` is a last resort. It is searched only if nothing fits without it or, for
        trials, if nothing fits safely.
        """

        def ranked(changes: Axes) -> Ranking:
            space = self.space(problem, axes | changes)
            estimates = estimator(problem, space.recipes)
            return Ranking(problem, space.recipes, estimates, space.notes, estimator)

        if axes["offload"] is not None:
            return ranked({})
        if self.for_trials and min_fit_probability:
            min_fit_probability = max(min_fit_probability, SAFE)
        low_memory: Axes = {field: None for field in LOW_MEMORY_FIELDS if axes[field] == ()}

        ranking = ranked(NO_OFFLOAD)
        best = ranking.best(min_fit_probability)
        if best:
            # The built-in trainer's low-memory loss or update may spare it the recompute.
            forced_to_recompute = axes["recompute"] is None and best.recompute != "none"
            if forced_to_recompute and low_memory and problem.framework.built_in:
                return ranked(NO_OFFLOAD | low_memory)
            return ranking

        ranking = ranked(low_memory)
        if self.for_trials or ranking.best(min_fit_probability) or _steps_on_host(ranking.recipes):
            return ranking
        # A pinned field keeps the built-in trainer from offloading. A plan estimates the offload
        # all the same, and says that no trial can run it.
        with suppress(BadInput):
            offloading = ranked({"offload": _optimizer_offloads(problem)})
            if offloading.best(min_fit_probability):
                return offloading
        return ranking


def offloads_optimizer(offload: Choice) -> bool:
    """Return whether a value of `recipe.offload` moves the optimizer to the host."""
    return "optimizer" in offloaded(str(offload))


def _optimizer_offloads(problem: Problem) -> tuple[Choice, ...]:
    return tuple(filter(offloads_optimizer, RULES["offload"](problem).searched or ()))


def _steps_on_host(recipes: Recipes) -> bool:
    return any(map(offloads_optimizer, recipes.values_of("offload")))
