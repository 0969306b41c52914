"""A simulated sweep's truth is the cost model of a changed problem, and effects that it lacks."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from autotune.priors.columns import Column, Recipes
from autotune.priors.predict import estimate_recipes
from autotune.priors.rates import achieved_rates
from autotune.priors.time.step import TIME_CATEGORIES
from autotune.schema.problem import Problem
from autotune.schema.recipe import Choice, in_order

# All of these are standard deviations of logarithms. docs/benchmarks.md says how they were set.
FRAMEWORK_SPREADS = {
    "kernel_factor": 0.06,
    "traffic_factor": 0.15,
    "launch_us": 0.25,
    "network_factor": 0.15,
    "activation_factor": 0.08,
}
CLUSTER_SPREADS = {"nic_share": 0.2, "link_gb_per_s": 0.15}
CATEGORY_SPREAD = 0.1
SETTING_TIME_SPREAD = 0.025
SETTING_MEMORY_SPREAD = 0.03
RECIPE_TIME_SPREAD = 0.015
RECIPE_MEMORY_SPREAD = 0.02
COMMON_MEMORY_SPREAD = 0.02
# The prior is fitted to runs that had hidden causes too, most of which slow a step. So it is right
# for the median sweep, and a sweep without any is faster than it says.
TIME_WITHOUT_CAUSES = 0.94
# Above this share of the memory, an allocator that thrashes starts to empty its cache.
THRASHING_FROM = 0.8


@dataclass(frozen=True, kw_only=True)
class Truth:
    """The truth is what each recipe does, without the noise of a run."""

    speed: Column
    """Tokens/s/device. A recipe that does not fit has the speed of the step that fails."""
    peak_bytes: Column
    fits: Column


@dataclass(kw_only=True)
class World:
    """A world is how a sweep's recipes really run. Hidden causes change it in place."""

    problem: Problem
    recipes: Recipes
    """What runs in place of each recipe that is asked for."""
    category_factors: dict[str, Column] = field(
        default_factory=lambda: dict.fromkeys(TIME_CATEGORIES, 1.0)
    )
    time_factor: Column = 1.0
    memory_factor: Column = 1.0
    last_stage_bytes: Column = 0.0
    """What the last pipeline stage holds beyond the cost model's peak."""
    taken_share: float = 0.0
    """The share of each device that the job cannot use, and that its peak does not show."""
    thrashing: float = 0.0
    """The share by which a step is longer when the device is full."""

    def change(self, section: str, **values: Any) -> None:
        """Set these keys of the problem's `framework`, `cluster` or `job`."""
        changed = replace(getattr(self.problem, section), **values)
        self.problem = replace(self.problem, **{section: changed})

    def scale(self, section: str, key: str, factor: float) -> None:
        """Multiply one key of a section of the problem."""
        self.change(section, **{key: getattr(getattr(self.problem, section), key) * factor})

    def slow_kernels(self, efficiency: str, slowdown: float) -> None:
        """Divide one of the cluster's efficiencies, which its preset may leave to a default."""
        usual = getattr(achieved_rates(self.problem.cluster), efficiency)
        self.change("cluster", **{efficiency: usual / slowdown})

    def force(self, setting: str, value: Choice) -> None:
        """Run every recipe with this value, whatever it asks for."""
        first_value = np.zeros(len(self.recipes), np.intp)
        self.recipes = self.recipes.with_field(setting, [value], first_value)

    def varies(self, setting: str) -> bool:
        """Return whether the recipes differ in this setting."""
        return len(self.recipes.values_of(setting)) > 1

    def truth(self) -> Truth:
        """Return what each recipe does in this world."""
        estimates = estimate_recipes(self.problem, self.recipes, itemised=True)
        last_stage_bytes = estimates.last_stage_reserved_bytes + self.last_stage_bytes
        added_bytes = np.maximum(0, last_stage_bytes - estimates.reserved_bytes)
        memory_bytes = self.problem.cluster.memory_bytes
        use = (estimates.memory_use + added_bytes / memory_bytes) * self.memory_factor
        use /= 1 - self.taken_share
        peak_bytes = (estimates.reserved_bytes + added_bytes) * self.memory_factor
        # An allocator gives back what it only caches before it fails.
        free_bytes = (1 - self.taken_share) * memory_bytes - estimates.context_bytes

        shares = zip(TIME_CATEGORIES, estimates.time_shares.T, strict=True)
        by_category = sum(share * self.category_factors[name] for name, share in shares)
        pressure = np.clip((use - THRASHING_FROM) / (1 - THRASHING_FROM), 0, 1)
        step_s = estimates.step_time_s * by_category * self.time_factor
        step_s *= 1 + self.thrashing * pressure
        return Truth(
            speed=self.problem.tokens_per_s_per_device(step_s),
            peak_bytes=np.minimum(peak_bytes, free_bytes),
            fits=use <= 1,
        )


def ordinary_world(problem: Problem, recipes: Recipes, generator: Generator) -> World:
    """Return a world with no hidden cause, in which everything is a little off."""
    world = World(problem=problem, recipes=recipes)
    for section, spreads in (("framework", FRAMEWORK_SPREADS), ("cluster", CLUSTER_SPREADS)):
        for key, spread in spreads.items():
            world.scale(section, key, generator.lognormal(0, spread))
    for category in TIME_CATEGORIES:
        world.category_factors[category] = generator.lognormal(0, CATEGORY_SPREAD)

    world.time_factor = generator.lognormal(0, RECIPE_TIME_SPREAD, len(recipes))
    world.time_factor *= TIME_WITHOUT_CAUSES
    world.memory_factor = generator.lognormal(0, RECIPE_MEMORY_SPREAD, len(recipes))
    world.memory_factor *= generator.lognormal(0, COMMON_MEMORY_SPREAD)
    for setting in filter(world.varies, recipes.fields):
        for value in in_order(recipes.values_of(setting)):
            has_it = recipes.have(setting, value)
            world.time_factor[has_it] *= generator.lognormal(0, SETTING_TIME_SPREAD)
            world.memory_factor[has_it] *= generator.lognormal(0, SETTING_MEMORY_SPREAD)
    return world
