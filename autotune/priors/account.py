"""One recipe's memory and time, category by category."""

from dataclasses import dataclass

import numpy as np

from autotune.priors.columns import Recipes, Tally
from autotune.priors.layouts import Layouts
from autotune.priors.memory.peak import StageMemory, capacity_bytes
from autotune.priors.memory.trainer import activations_of
from autotune.priors.rates import achieved_rates, overheads
from autotune.priors.stages import Stage, telling_stages
from autotune.priors.time.step import TIME_CATEGORIES, step_time, step_work
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

MEMORY_CATEGORIES = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "logits",
    "gathered",
    "buffers",
    "reserve",
)


@dataclass(frozen=True)
class StageAccount:
    layers: int
    micro_batches_in_flight: float
    memory_bytes: dict[str, float]  # at its peak

    @property
    def peak_bytes(self) -> float:
        return sum(self.memory_bytes.values())


@dataclass(frozen=True)
class Account:
    stages: list[StageAccount]
    context_bytes: float  # beside the peak
    time_s: dict[str, float]

    @property
    def fullest(self) -> StageAccount:
        return max(self.stages, key=lambda stage: stage.peak_bytes)


def account_of(problem: Problem, recipe: Recipe) -> Account:
    layouts = Layouts(problem, Recipes.of([recipe]))
    activations, stages, host_bytes = activations_of(layouts), [], 0.0
    for index in range(recipe.pp):
        stage = Stage(layouts, index)
        held = StageMemory(layouts, stage, activations)
        memory = _plain(held.at_peak(), MEMORY_CATEGORIES)
        host_bytes = np.maximum(host_bytes, held.host_bytes * problem.cluster.devices_on_a_node)
        stages.append(StageAccount(int(stage.layers), float(stage.in_flight), memory))
    seconds = step_time(step_work(layouts, telling_stages(layouts), host_bytes), overheads(problem))
    return Account(
        stages,
        problem.cluster.memory_bytes - float(capacity_bytes(layouts)),
        _plain(seconds, TIME_CATEGORIES),
    )


def speed_of_light_s(problem: Problem, recipe: Recipe) -> float:
    """The step if every device did nothing but the model's FLOPs, at its dense peak in the recipe's format."""
    precision = problem.multiplies_in(recipe) if problem.framework.built_in else recipe.precision
    peak_flops_per_s = achieved_rates(problem.cluster).peak_flops_per_s(precision)
    return problem.flops_per_step / (peak_flops_per_s * problem.cluster.devices)


def _plain(tally: Tally, categories: tuple[str, ...]) -> dict[str, float]:
    assert tally.keys() <= set(categories)
    return {name: max(0.0, float(np.squeeze(tally.get(name, 0.0)))) for name in categories}
