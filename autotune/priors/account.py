"""One recipe's memory and time, category by category."""

from dataclasses import dataclass

import numpy as np

from autotune.priors.columns import Recipes, Tally, as_float
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.allocator import capacity_bytes
from autotune.priors.memory.peak import StageMemory
from autotune.priors.pipeline import slowest_candidates, stage_at
from autotune.priors.rates import achieved_rates, overheads
from autotune.priors.time.step import TIME_CATEGORIES, step_time
from autotune.priors.time.work import step_work
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

MEMORY_CATEGORIES = (
    *("weights", "gradients", "optimizer", "reference", "vllm", "activations"),
    *("logits", "kv_cache", "gathered", "buffers", "reserve"),
)


@dataclass(frozen=True)
class StageAccount:
    """What one pipeline stage holds at its peak."""

    layers: int
    micro_batches_in_flight: float
    memory_bytes: dict[str, float]

    @property
    def peak_bytes(self) -> float:
        """The sum of all categories."""
        return sum(self.memory_bytes.values())


@dataclass(frozen=True)
class Account:
    """The memory of every stage, and the time of a step."""

    stages: list[StageAccount]
    context_bytes: float
    """What the driver and the collectives take beside the peak."""
    time_s: dict[str, float]

    @property
    def fullest(self) -> StageAccount:
        """The stage with the highest peak."""
        return max(self.stages, key=lambda stage: stage.peak_bytes)


def account_of(problem: Problem, recipe: Recipe) -> Account:
    """Return where a recipe's memory and time go."""
    layouts, cluster = Layouts(problem, Recipes.of([recipe])), problem.cluster
    activations = Activations(layouts)
    accounts, host_bytes = [], 0.0
    for index in range(recipe.pp):
        stage = stage_at(layouts, index)
        memory = StageMemory(stage, activations)
        host_bytes = np.maximum(host_bytes, memory.host_bytes * cluster.devices_on_a_node)
        at_peak = _by_category(memory.at_peak(), MEMORY_CATEGORIES)
        accounts.append(StageAccount(round(stage.layers), float(stage.in_flight), at_peak))
    work = step_work(layouts, slowest_candidates(layouts), host_bytes)
    return Account(
        stages=accounts,
        context_bytes=cluster.memory_bytes - as_float(capacity_bytes(layouts, cluster)),
        time_s=_by_category(step_time(work, overheads(problem)), TIME_CATEGORIES),
    )


def speed_of_light_s(problem: Problem, recipe: Recipe) -> float:
    """Return a step's time if every device did only the model's FLOPs, at its dense peak."""
    can_emulate = problem.framework.model_code == "native"
    precision = problem.multiplies_in(recipe) if can_emulate else recipe.precision
    peak_flops_per_s = achieved_rates(problem.cluster).peak_flops_per_s(precision)
    return problem.flops_per_step / (peak_flops_per_s * problem.cluster.devices)


def _by_category(tally: Tally, categories: tuple[str, ...]) -> dict[str, float]:
    assert tally.keys() <= set(categories)
    return {name: max(0.0, as_float(tally.get(name, 0.0))) for name in categories}
