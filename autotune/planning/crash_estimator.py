"""Correct the estimates of a run, and of its edits, by what its crash has shown."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autotune.inputs.logs.crash import Crash
from autotune.planning.ranking import Estimator
from autotune.priors.account import account_of
from autotune.priors.columns import Column, Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.allocator import capacity_bytes
from autotune.priors.predict import PriorEstimates
from autotune.priors.uncertainty import chance_of_fitting
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

# A crash in one of these phases is mended only by an edit that shrinks what the phase holds.
HELD_BY_PHASE = {"loading": ("weights",), "optimizer": ("weights", "gradients", "optimizer")}
LEAST_SAVING = 0.02


@dataclass(frozen=True, kw_only=True)
class CrashEstimator:
    """This is an `Estimator` whose memory is no less than the log proves."""

    base: Estimator
    predicted_tensors_bytes: float
    memory_use: float
    """The run's own predicted need, as a share of what the allocator can have."""
    factor: float = 1.0
    """How many times the predicted memory every recipe needs."""
    room_share: float = 1.0
    """What the allocator could have had by the log, as a share of what was predicted."""

    @classmethod
    def of(cls, crash: Crash, problem: Problem, recipe: Recipe, base: Estimator) -> Self:
        """Return the estimator for the run that crashed with this recipe."""
        recipes = Recipes.of([recipe])
        estimates = base(problem, recipes)
        tensors_bytes = float(estimates.allocated_bytes[0])
        memory_use = float(estimates.memory_use[0])
        estimator = cls(base=base, predicted_tensors_bytes=tensors_bytes, memory_use=memory_use)
        if crash.memory is None or crash.phase in ("evaluation", "saving"):
            return estimator
        room_bytes = crash.memory.capacity_bytes - crash.memory.outside_torch_bytes
        predicted_room_bytes = np.min(capacity_bytes(Layouts(problem, recipes), problem.cluster))
        return replace(
            estimator,
            factor=max(1.0, (crash.least_need_bytes or 0) / tensors_bytes),
            room_share=min(1.0, float(room_bytes / predicted_room_bytes)),
        )

    def knowing_it_does_not_fit(self) -> Self:
        """Return the estimator by which the run itself needs at least all the memory."""
        return replace(self, factor=max(self.factor, self.room_share / self.memory_use))

    def __call__(self, problem: Problem, recipes: Recipes) -> PriorEstimates:
        """Return the corrected estimates of these recipes."""
        estimates = self.base(problem, recipes)
        memory_use = estimates.memory_use * self.factor / self.room_share
        fits = chance_of_fitting(memory_use, 1.0, estimates.memory_error)
        return replace(
            estimates,
            reserved_bytes=self._reserved_bytes(problem, estimates),
            memory_use=memory_use,
            fit_probability=np.minimum(fits, estimates.fit_probability),
        )

    def _reserved_bytes(self, problem: Problem, estimates: PriorEstimates) -> Column:
        """Return the peak with more tensors, and the same reserve beside them."""
        return estimates.reserved_bytes + (self.factor - 1) * estimates.allocated_bytes


def reaches_the_phase(
    crash: Crash, before: tuple[Problem, Recipe], after: tuple[Problem, Recipe]
) -> bool:
    """Return whether an edit shrinks what the run held in the phase in which it crashed."""
    categories = HELD_BY_PHASE.get(crash.phase or "")
    if categories is None or (after[1].sharded_loading and not before[1].sharded_loading):
        return True
    old_bytes, new_bytes = (
        sum(account_of(*run).fullest.memory_bytes[name] for name in categories)
        for run in (before, after)
    )
    return new_bytes <= (1 - LEAST_SAVING) * old_bytes
