"""Correct the estimates of a run, and of its edits, by what its crash has shown."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from autotune.inputs.logs.crash import Crash
from autotune.planning.ranking import Estimator
from autotune.priors.columns import Column, Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.allocator import capacity_bytes
from autotune.priors.memory.state import State
from autotune.priors.pipeline import fullest_candidates
from autotune.priors.predict import PriorEstimates, batches
from autotune.priors.uncertainty import chance_of_fitting
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

# These phases hold no activations, so only an edit that shrinks the state mends a crash in one.
PHASES_OF_STATE = ("loading", "optimizer")
LEAST_SAVING = 0.02


@dataclass(frozen=True, kw_only=True)
class CrashEstimator:
    """This is an `Estimator` whose memory is no less than the log proves."""

    base: Estimator
    predicted_tensors_bytes: float
    memory_use: float
    """The run's own predicted need, as a share of what the allocator can have."""
    phase: str | None = None
    """The phase of the crash, if it is one of PHASES_OF_STATE."""
    held_bytes: float = 0
    """The state that the run held in that phase."""
    must_hold_less: bool = False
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
        if crash.phase in PHASES_OF_STATE:
            held_bytes = float(_held_bytes(problem, recipes, crash.phase)[0])
            estimator = replace(estimator, phase=crash.phase, held_bytes=held_bytes)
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
        factor = max(self.factor, self.room_share / self.memory_use)
        return replace(self, factor=factor, must_hold_less=True)

    def __call__(self, problem: Problem, recipes: Recipes) -> PriorEstimates:
        """Return the corrected estimates of these recipes."""
        estimates = self.base(problem, recipes)
        memory_use = estimates.memory_use * self.factor / self.room_share
        room_bytes = problem.cluster.memory_bytes - estimates.context_bytes
        fits = chance_of_fitting(memory_use * room_bytes, room_bytes, estimates.memory_error)
        peak_bytes = estimates.reserved_bytes + (self.factor - 1) * estimates.allocated_bytes
        if self.phase and self.must_hold_less:
            held_bytes = _held_bytes(problem, recipes, self.phase)
            fits = np.where(held_bytes < (1 - LEAST_SAVING) * self.held_bytes, fits, 0.0)
        return replace(
            estimates,
            # The allocator gives up its reserve before it fails.
            reserved_bytes=np.minimum(peak_bytes, np.maximum(1, memory_use) * room_bytes),
            memory_use=memory_use,
            fit_probability=np.minimum(fits, estimates.fit_probability),
        )



def _held_bytes(problem: Problem, recipes: Recipes, phase: str) -> Column:
    """Return the state that the fullest rank of each recipe holds in one of PHASES_OF_STATE."""
    held_bytes = np.zeros(len(recipes))
    for rows in batches(recipes):
        for stage in fullest_candidates(Layouts(problem, recipes.take(rows))):
            state = State(stage)
            size_bytes = state.weights
            if phase == "optimizer":
                size_bytes = size_bytes + state.gradients + state.optimizer
            held_bytes[rows] = np.maximum(held_bytes[rows], size_bytes)
    # Whole loading holds more than the shards, whatever their size.
    return np.where(
        recipes.have("sharded_loading", False) & (phase == "loading"), np.inf, held_bytes
    )
