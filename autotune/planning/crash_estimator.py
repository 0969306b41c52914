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
HELD_BY_PHASE = {"loading": ("weights",), "optimizer": ("weights", "gradients", "optimizer")}
LEAST_SAVING = 0.02


@dataclass(frozen=True, kw_only=True)
class CrashEstimator:
    """This is an `Estimator` whose memory is no less than the log proves."""

    base: Estimator
    predicted_tensors_bytes: float
    memory_use: float
    """The run's own predicted need, as a share of what the allocator can have."""
    held: tuple[str, ...] = ()
    """The parts of the state that the phase of the crash holds, if it holds nothing else."""
    held_bytes: float = 0
    """What those parts took in the run."""
    was_loading_whole: bool = False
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
        if crash.fails_at_any_batch:
            smallest = recipes.with_values({"micro_batch": 1})
            memory_use = float(base(problem, smallest).memory_use[0])
        estimator = cls(base=base, predicted_tensors_bytes=tensors_bytes, memory_use=memory_use)
        if held := HELD_BY_PHASE.get(crash.phase or ""):
            estimator = replace(
                estimator,
                held=held,
                held_bytes=float(state_bytes(problem, recipes, *held)[0]),
                was_loading_whole=crash.phase == "loading" and not recipe.sharded_loading,
            )
        if crash.memory is None or crash.is_outside_training:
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
        more_bytes = (self.factor - 1) * estimates.allocated_bytes
        estimates = _with_memory_use(
            problem,
            replace(estimates, reserved_bytes=estimates.reserved_bytes + more_bytes),
            estimates.memory_use * self.factor / self.room_share,
        )
        if not (self.held and self.must_hold_less):
            return estimates
        is_less = state_bytes(problem, recipes, *self.held) < (1 - LEAST_SAVING) * self.held_bytes
        if self.was_loading_whole:  # which holds the whole model, however small the shards are
            is_less = is_less | recipes.have("sharded_loading", True)
        return replace(estimates, fit_probability=estimates.fit_probability * is_less)


def _with_memory_use(
    problem: Problem, estimates: PriorEstimates, memory_use: Column
) -> PriorEstimates:
    """Return the estimates with this higher need, and the chance of fitting that follows."""
    room_bytes = problem.cluster.memory_bytes - estimates.context_bytes
    fits = chance_of_fitting(memory_use * room_bytes, room_bytes, estimates.memory_error)
    # The allocator gives up its reserve before it fails.
    most_bytes = np.maximum(1, memory_use) * room_bytes
    return replace(
        estimates,
        reserved_bytes=np.minimum(estimates.reserved_bytes, most_bytes),
        memory_use=memory_use,
        fit_probability=np.minimum(fits, estimates.fit_probability),
    )


def state_bytes(problem: Problem, recipes: Recipes, *parts: str) -> Column:
    """Return what these parts of `State` take on the fullest rank of each recipe."""
    sizes_bytes = np.zeros(len(recipes))
    for rows in batches(recipes):
        for state in map(State, fullest_candidates(Layouts(problem, recipes.take(rows)))):
            on_stage_bytes = sum(getattr(state, part) for part in parts)
            sizes_bytes[rows] = np.maximum(sizes_bytes[rows], on_stage_bytes)
    return sizes_bytes
