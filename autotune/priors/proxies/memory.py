"""The whole job's peak memory: from a trace, from a slice, or from the prior alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Recipes, as_float
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.peak import StageMemory
from autotune.priors.memory.workspaces import cublas_bytes
from autotune.priors.pipeline import fullest_candidates, stage_on_each_pool
from autotune.priors.predict import estimate_recipes
from autotune.rules.proxies import PROXY_MICRO_BATCHES, slice_layers
from autotune.schema.problem import Problem
from autotune.schema.readings import Slice, Trace
from autotune.schema.recipe import Recipe


@dataclass(frozen=True, kw_only=True)
class RankMemory:
    """The memory of the fullest rank."""

    peak_bytes: int
    """Its live tensors, with what the allocator reserves."""
    needed_bytes: int
    """The same, once the allocator has given back all that it can."""
    capacity_bytes: int

    @property
    def fits(self) -> bool:
        """Whether the job can run."""
        return self.needed_bytes <= self.capacity_bytes


class StagePeak(NamedTuple):
    """One stage's live tensors at their peak, and what the allocator would reserve beside them."""

    live_bytes: float
    most_reserve_bytes: float
    least_reserve_bytes: float
    capacity_bytes: float
    """What the allocator can have on the stage's own device."""

    @property
    def needed_bytes(self) -> float:
        """The peak once the allocator has given back all that it can."""
        return self.live_bytes + self.least_reserve_bytes

    @property
    def reserved_bytes(self) -> float:
        """The peak with as much reserve as the device has room for."""
        wanted_bytes = self.live_bytes + self.most_reserve_bytes
        return float(np.clip(self.capacity_bytes, self.needed_bytes, wanted_bytes))


def traced_memory(problem: Problem, recipe: Recipe, trace: Trace) -> RankMemory:
    """Return the memory that follows from a trace. Without a replay, the reserve is predicted."""
    layouts = Layouts(problem, Recipes.of([recipe]))
    activations = Activations(layouts)
    peaks = []
    for traced in trace.stages:
        for stage in stage_on_each_pool(layouts, traced.stage):
            peak = _predicted_peak(StageMemory(stage, activations))
            if reserve := traced.reserve:
                peak = peak._replace(
                    most_reserve_bytes=reserve.most_bytes, least_reserve_bytes=reserve.least_bytes
                )
            peaks.append(peak._replace(live_bytes=traced.peak_bytes))
    return _fullest_rank(peaks)


def workspaces_by_stage(problem: Problem, recipe: Recipe) -> dict[int, int]:
    """Return the stages that may be the fullest, each with what its matmuls' workspaces take.

    A fake GPU has none of those.
    """
    stages = fullest_candidates(Layouts(problem, Recipes.of([recipe])))
    return {round(as_float(stage.index)): round(as_float(cublas_bytes(stage))) for stage in stages}


def projected_memory(
    problem: Problem, recipe: Recipe, slice_recipe: Recipe, measured: Slice
) -> RankMemory:
    """Return the predicted memory, corrected by as much as the prediction of a slice was off."""
    one_stage = replace(slice_recipe, pp=1, bf16_last_layers=0)
    predicted = estimate_recipes(as_sliced(problem, slice_recipe), Recipes.of([one_stage]))
    ratio = measured.allocated_bytes / float(predicted.allocated_bytes[0])
    return predicted_memory(problem, recipe, ratio)


def predicted_memory(problem: Problem, recipe: Recipe, ratio: float = 1) -> RankMemory:
    """Return the prior's estimate of the memory, times a ratio."""
    layouts = Layouts(problem, Recipes.of([recipe]))
    activations = Activations(layouts)
    stages = [StageMemory(stage, activations) for stage in fullest_candidates(layouts)]
    return _fullest_rank([_predicted_peak(stage, ratio) for stage in stages])


def _predicted_peak(stage: StageMemory, ratio: float = 1) -> StagePeak:
    pinned_bytes = stage.needed_bytes - stage.allocated_bytes
    sizes_bytes = (stage.allocated_bytes, stage.reserve_bytes, pinned_bytes)
    live, most_reserve, least_reserve = (ratio * as_float(size) for size in sizes_bytes)
    return StagePeak(live, most_reserve, least_reserve, as_float(stage.capacity_bytes))


def as_sliced(problem: Problem, recipe: Recipe) -> Problem:
    """Return what a slice runs: a few layers and micro-batches, on one stage's ranks."""
    model, job, cluster = problem.model, problem.job, problem.cluster
    built = slice_layers(problem, recipe)
    left_out = max(0, problem.accumulation_steps(recipe) - PROXY_MICRO_BATCHES)
    left_out_sequences = left_out * recipe.micro_batch * problem.dp(recipe)
    return replace(
        problem,
        model=replace(
            model,
            layers=len(built),
            dense_layers=sum(number < model.dense_layers for number in built),
            full_attention_layers=min(model.full_attention_layers, len(built)),
        ),
        job=replace(job, global_batch=job.global_batch - left_out_sequences),
        cluster=replace(cluster, devices=cluster.devices // recipe.pp, devices_per_node=1),
    )


def _fullest_rank(peaks: Sequence[StagePeak]) -> RankMemory:
    """Return the highest peak, with the need of the stage that fills most of its own device."""
    tightest = max(peaks, key=lambda peak: peak.needed_bytes / peak.capacity_bytes)
    return RankMemory(
        peak_bytes=round(max(peak.reserved_bytes for peak in peaks)),
        needed_bytes=round(tightest.needed_bytes),
        capacity_bytes=round(tightest.capacity_bytes),
    )
