"""Both models' answers for many recipes."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass, fields
from functools import reduce

import numpy as np

from autotune.priors.columns import Column, Recipes
from autotune.priors.layouts import Layouts
from autotune.priors.memory.peak import StageMemory, capacity_bytes
from autotune.priors.memory.trainer import activations_of
from autotune.priors.rates import overheads
from autotune.priors.stages import telling_stages
from autotune.priors.time.step import TIME_CATEGORIES, step_time, step_work
from autotune.priors.uncertainty import HOST_MEMORY_ERROR, chance_of_fitting, memory_error
from autotune.schema.prediction import Prediction
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

CHUNK = 16_000  # recipes at a time: the arrays then stay in the processor's cache


@dataclass(frozen=True, kw_only=True)
class PriorEstimates:
    """One element a recipe. Memory is the maximum over ranks unless it is the first stage's."""

    step_time_s: Column
    allocated_bytes: Column
    reserved_bytes: Column
    first_stage_allocated_bytes: Column
    first_stage_reserved_bytes: Column
    memory_error: Column
    fullness: Column  # what the fullest rank cannot do without, as a share of the room for it
    host_bytes: Column  # of a node
    disk_bytes: Column
    fit_probability: Column
    # Only if they were asked for.
    offload_fit_probability: Column = None
    state_share: Column = None  # of the peak: weights, gradients and optimizer state
    time_shares: Column = None  # one column for each of TIME_CATEGORIES

    def prediction(self, problem: Problem, row: int) -> Prediction:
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
    # Recipes with as many stages go together, since the fewer stages there are, the less there is to work out.
    order = np.argsort(np.broadcast_to(recipes.number("pp"), len(recipes)), kind="stable")
    columns = {
        field.name: np.empty(len(recipes))
        for field in fields(PriorEstimates)
        if itemised or field.default is MISSING
    }
    if itemised:
        columns["time_shares"] = np.empty((len(recipes), len(TIME_CATEGORIES)), np.float32)
    for rows in np.array_split(order, -(-len(recipes) // CHUNK)):
        estimates = _price(problem, recipes.take(rows), itemised)
        for name, column in columns.items():
            column[rows] = getattr(estimates, name)
    return PriorEstimates(**columns)


def predict(problem: Problem, recipes: Sequence[Recipe]) -> dict[Recipe, Prediction]:
    estimates = estimate_recipes(problem, Recipes.of(recipes))
    return {recipe: estimates.prediction(problem, row) for row, recipe in enumerate(recipes)}


def _price(problem: Problem, recipes: Recipes, itemised: bool) -> PriorEstimates:
    cluster, layouts = problem.cluster, Layouts(problem, recipes)
    stages, activations = telling_stages(layouts), activations_of(layouts)
    memories = [StageMemory(layouts, stage, activations) for stage in stages]

    def most(name: str) -> Column:
        return reduce(np.maximum, (getattr(memory, name) for memory in memories))

    needed, room = most("needed_bytes"), capacity_bytes(layouts)
    host, disk = (
        most("host_bytes") * cluster.devices_on_a_node,
        most("disk_bytes") * cluster.devices_on_a_node,
    )
    state_share = most("state_bytes") / needed
    error, offload_fits = memory_error(problem, state_share), 1.0
    for offloaded, limit in ((host, cluster.host_capacity_bytes), (disk, cluster.disk_bytes)):
        if limit and np.any(offloaded):
            offload_fits *= chance_of_fitting(offloaded, limit, HOST_MEMORY_ERROR)
    seconds = step_time(step_work(layouts, stages, host), overheads(problem))
    step_time_s = seconds.total
    shares = (
        np.broadcast_to(seconds.get(name, 0) / step_time_s, len(recipes))
        for name in TIME_CATEGORIES
    )
    return PriorEstimates(
        step_time_s=step_time_s,
        allocated_bytes=most("allocated_bytes"),
        reserved_bytes=most("reserved_bytes"),
        first_stage_allocated_bytes=memories[0].allocated_bytes,
        first_stage_reserved_bytes=memories[0].reserved_bytes,
        memory_error=error,
        fullness=needed / room,
        host_bytes=host,
        disk_bytes=disk,
        fit_probability=chance_of_fitting(needed, room, error) * offload_fits,
        offload_fit_probability=offload_fits,
        state_share=state_share,
        time_shares=np.stack(list(shares), axis=1) if itemised else None,
    )
