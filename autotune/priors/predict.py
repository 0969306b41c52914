"""The prior's entry point: step time, memory and the chance of fitting, for many recipes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass, fields
from functools import reduce
from itertools import product

import numpy as np

from autotune.priors.columns import Column, Indices, Recipes, Tally, when
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.allocator import context_bytes
from autotune.priors.memory.peak import StageMemory
from autotune.priors.pipeline import (
    fullest_candidates,
    pools_of,
    slowest_candidates,
    states_its_stages,
)
from autotune.priors.rates import overheads
from autotune.priors.time.step import TIME_CATEGORIES, TRANSFERS, step_time
from autotune.priors.time.work import step_work
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, chance_of_fitting, memory_error
from autotune.schema.cluster import Cluster
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

# With this many recipes at a time, the arrays stay in the processor's cache.
BATCH_SIZE = 16_000
FEW_STAGES = 4


@dataclass(frozen=True, kw_only=True)
class PriorEstimates:
    """Columns with one element for each recipe. By default, memory is the fullest rank's."""

    step_time_s: Column
    allocated_bytes: Column
    reserved_bytes: Column
    first_stage_allocated_bytes: Column
    first_stage_reserved_bytes: Column
    last_stage_allocated_bytes: Column
    last_stage_reserved_bytes: Column
    context_bytes: Column
    """What the driver and the collectives take beside the reserved memory."""
    memory_error: Column
    memory_use: Column
    """The least memory that the rank needs, as a share of its capacity."""
    host_bytes: Column
    """What a whole node offloads to its memory."""
    disk_bytes: Column
    fit_probability: Column
    transfer_share: Column
    """The share of the step that waits for other ranks or for the host's memory."""
    launch_share: Column
    """The share of the step that waits for the host to launch kernels."""

    # These are None unless the estimates are itemised.
    offload_fit_probability: Column = None
    state_share: Column = None
    """The share of the peak that is weights, gradients and optimizer state."""
    time_shares: Column = None
    """The shares of the step, with one column for each of TIME_CATEGORIES."""

    def prediction(self, problem: Problem, row: int) -> Prediction:
        """Return the main figures of one recipe."""
        step_time_s = float(self.step_time_s[row])
        return Prediction(
            step_time_s=step_time_s,
            tokens_per_s_per_device=problem.tokens_per_s_per_device(step_time_s),
            peak_bytes=round(self.reserved_bytes[row]),
            fit_probability=float(self.fit_probability[row]),
        )


def estimate_recipes(
    problem: Problem, recipes: Recipes, *, itemised: bool = False
) -> PriorEstimates:
    """Return the prior's estimates of these recipes."""
    count = len(recipes)
    names = [field.name for field in fields(PriorEstimates) if itemised or field.default is MISSING]
    columns = {name: np.empty(count) for name in names}
    if itemised:
        columns["time_shares"] = np.empty((count, len(TIME_CATEGORIES)), np.float32)
    for rows in batches(recipes):
        estimates = _estimate_batch(Layouts(problem, recipes.take(rows)), itemised)
        for name, column in columns.items():
            column[rows] = getattr(estimates, name)
    return PriorEstimates(**columns)


def estimate_step_times_s(problem: Problem, recipes: Recipes, host_bytes: Column) -> Column:
    """Return the step times alone, which is quick, given the `host_bytes` of the estimates."""
    step_time_s = np.empty(len(recipes))
    for rows in batches(recipes):
        layouts = Layouts(problem, recipes.take(rows))
        work = step_work(layouts, slowest_candidates(layouts), host_bytes[rows])
        step_time_s[rows] = step_time(work, overheads(problem)).total
    return step_time_s


def predict(problem: Problem, recipes: Sequence[Recipe]) -> dict[Recipe, Prediction]:
    """Return the main figures of each of a few recipes."""
    estimates = estimate_recipes(problem, Recipes.of(recipes))
    return {recipe: estimates.prediction(problem, row) for row, recipe in enumerate(recipes)}


def batches(recipes: Recipes) -> Iterator[Indices]:
    """Yield the rows in batches, each of which has one sharding library and one technique."""
    count = len(recipes)
    stages = np.broadcast_to(recipes.number("pp"), count)
    # Where stages are stated, or under zero-bubble, any stage may be the fullest. Such recipes
    # would slow the others of their batch, so they go apart.
    is_deep = recipes.have("pp_schedule", "zero_bubble") & (stages > FEW_STAGES)
    is_slow = states_its_stages(recipes) | (is_deep & (count > BATCH_SIZE))
    backends, techniques = recipes.values_of("sharding_backend"), recipes.values_of("technique")
    for backend, technique in product(backends, techniques):
        rows = recipes.rows_with({"sharding_backend": backend, "technique": technique})
        # Recipes with as many stages go together, since fewer stages take less work.
        rows = rows[np.argsort(stages[rows], kind="stable")]
        for alike in (rows[~is_slow[rows]], rows[is_slow[rows]]):
            if len(alike):
                yield from np.array_split(alike, math.ceil(len(alike) / BATCH_SIZE))


def stage_fit_probability(memory: StageMemory, factor: Column = 1.0) -> Column:
    """Return the chance that one stage fits on its device, if it needs so many times as much."""
    error = memory_error(memory.stage.layouts.problem, memory.state_bytes / memory.needed_bytes)
    return chance_of_fitting(factor * memory.needed_bytes, memory.capacity_bytes, error)


def _estimate_batch(layouts: Layouts, itemised: bool) -> PriorEstimates:
    problem, cluster = layouts.problem, layouts.problem.cluster
    activations = Activations(layouts)
    stages = [StageMemory(stage, activations) for stage in fullest_candidates(layouts)]
    memory_use = _most(stage.needed_bytes / stage.capacity_bytes for stage in stages)
    state_share, device_fits = _state_share_and_fit(layouts, stages, memory_use)
    host_bytes, disk_bytes, offload_fits = _offloaded(cluster, stages)
    firsts = [memory for memory in stages if np.any(memory.stage.first)]
    lasts = [memory for memory in stages if np.any(memory.stage.last)]

    work = step_work(layouts, slowest_candidates(layouts), host_bytes)
    seconds = step_time(work, overheads(problem))
    step_s = seconds.total
    return PriorEstimates(
        step_time_s=step_s,
        allocated_bytes=_most(stage.allocated_bytes for stage in stages),
        reserved_bytes=_most(stage.reserved_bytes for stage in stages),
        first_stage_allocated_bytes=_most(
            when(one.stage.first, one.allocated_bytes) for one in firsts
        ),
        first_stage_reserved_bytes=_most(
            when(one.stage.first, one.reserved_bytes) for one in firsts
        ),
        last_stage_allocated_bytes=_most(
            when(one.stage.last, one.allocated_bytes) for one in lasts
        ),
        last_stage_reserved_bytes=_most(when(one.stage.last, one.reserved_bytes) for one in lasts),
        context_bytes=context_bytes(layouts, cluster),
        memory_error=memory_error(problem, state_share),
        memory_use=memory_use,
        host_bytes=host_bytes,
        disk_bytes=disk_bytes,
        fit_probability=device_fits * offload_fits,
        transfer_share=seconds.total_of(*TRANSFERS) / step_s,
        launch_share=seconds["launch"] / step_s,
        offload_fit_probability=offload_fits,
        state_share=state_share,
        time_shares=_time_shares(seconds, len(layouts.recipes)) if itemised else None,
    )


def _most(columns: Iterable[Column]) -> Column:
    return reduce(np.maximum, columns)


def _state_share_and_fit(
    layouts: Layouts, stages: Sequence[StageMemory], memory_use: Column
) -> tuple[Column, Column]:
    """Return the share of the peak that is state, and the chance that the devices hold the peak."""
    problem = layouts.problem
    needed_bytes = _most(stage.needed_bytes for stage in stages)
    state_share = _most(stage.state_bytes for stage in stages) / needed_bytes
    error = memory_error(problem, state_share)
    fits = chance_of_fitting(needed_bytes, needed_bytes / memory_use, error)
    are_unlike = states_its_stages(layouts.recipes) | bool(problem.cluster.pools)
    if not np.any(are_unlike):
        return state_share, fits
    # Such stages differ in their share of state, so the one that is least likely to fit decides.
    least = np.inf
    for stage in stages:
        chance = stage_fit_probability(stage)
        decides = are_unlike & (chance < least)
        state_share = np.where(decides, stage.state_bytes / stage.needed_bytes, state_share)
        least = np.minimum(least, chance)
    return state_share, np.where(are_unlike, least, fits)


def _offloaded(cluster: Cluster, stages: Sequence[StageMemory]) -> tuple[Column, Column, Column]:
    """Return the most that a node offloads to its memory and its disk, and the chance of room."""
    most_host_bytes, most_disk_bytes, probability = 0.0, 0.0, 1.0
    for pool in pools_of(cluster).values():
        on_pool = [memory for memory in stages if memory.stage.cluster.name == pool.name]
        host_bytes = _most(stage.host_bytes for stage in on_pool) * pool.devices_on_a_node
        disk_bytes = _most(stage.disk_bytes for stage in on_pool) * pool.devices_on_a_node
        most_host_bytes = np.maximum(most_host_bytes, host_bytes)
        most_disk_bytes = np.maximum(most_disk_bytes, disk_bytes)
        probability = np.minimum(
            probability, _offload_fit_probability(pool, host_bytes, disk_bytes)
        )
    return most_host_bytes, most_disk_bytes, probability


def _offload_fit_probability(cluster: Cluster, host_bytes: Column, disk_bytes: Column) -> Column:
    probability = 1.0
    limits = ((host_bytes, cluster.host_capacity_bytes), (disk_bytes, cluster.disk_bytes))
    for offloaded_bytes, limit_bytes in limits:
        if limit_bytes and np.any(offloaded_bytes):
            probability *= chance_of_fitting(offloaded_bytes, limit_bytes, HOST_MEMORY_ERROR)
    return probability


def _time_shares(seconds: Tally, count: int) -> Column:
    step_s = seconds.total
    shares = [np.broadcast_to(seconds.get(name, 0) / step_s, count) for name in TIME_CATEGORIES]
    return np.stack(shares, axis=1)
