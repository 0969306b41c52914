"""The hidden causes that mislead the prior, and what each would do to every recipe.

A cause is one setting of the cluster or of the framework. Its effect is found by estimating the
recipes again with that setting changed, so it is just what a later plan would predict.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from autotune.priors.columns import Column, Recipes
from autotune.priors.predict import PriorEstimates, estimate_recipes, estimate_step_times_s
from autotune.schema.problem import Problem


def _always(problem: Problem, recipes: Recipes) -> bool:
    return True


@dataclass(frozen=True, kw_only=True)
class Cause:
    """A cause is a coefficient that is off by some factor, or a mechanism that nobody stated."""

    section: Literal["cluster", "framework"]
    setting: str
    value: bool | float | None = None
    """What a mechanism makes of the setting. A coefficient has none, and is multiplied."""
    subject: str
    """A coefficient's subject and verb, to which the factor is added, or a mechanism's clause."""
    chance: float
    """How often it is what misleads the prior. It is assumed."""
    factors: tuple[float, ...] = (1,)
    """The factors by which a coefficient may be off, all equally likely."""
    spread: float = 0
    """The standard deviation of a coefficient's usual error, in doublings."""
    moves_memory: bool = False
    can_matter: Callable[[Problem, Recipes], bool] = _always

    @property
    def is_coefficient(self) -> bool:
        """Whether the cause comes in degrees."""
        return self.value is None

    def value_in(self, problem: Problem, factor: float) -> bool | float:
        """Return the setting's value if this cause is at work in the problem."""
        if self.value is not None:
            return self.value
        return float(factor * getattr(getattr(problem, self.section), self.setting))

    def sentence(self, factor: float) -> str:
        """Return the cause in words, such as "matmuls are 1.4x slower than predicted"."""
        if not self.is_coefficient:
            return self.subject
        more, less = ("larger", "smaller") if self.moves_memory else ("slower", "faster")
        times, direction = (1 / factor, less) if factor < 1 else (factor, more)
        number = f"{times:.3g}" if times < 100 else f"{times:,.0f}"
        return f"{self.subject} {number}x {direction} than predicted"

    def applied_to(self, problem: Problem, factor: float) -> Problem:
        """Return the problem with this cause at work."""
        settings: dict[str, Any] = {self.setting: self.value_in(problem, factor)}
        section = replace(getattr(problem, self.section), **settings)
        return replace(problem, **{self.section: section})


def _crosses_nodes(problem: Problem, recipes: Recipes) -> bool:
    return problem.cluster.linked_devices < problem.cluster.devices


def _has_links(problem: Problem, recipes: Recipes) -> bool:
    return problem.cluster.devices > 1


def _offloads(problem: Problem, recipes: Recipes) -> bool:
    return recipes.values_of("offload") != {"none"}


def _has_tp(problem: Problem, recipes: Recipes) -> bool:
    return _is_foreign(problem, recipes) and recipes.values_of("tp") != {1}


def _is_foreign(problem: Problem, recipes: Recipes) -> bool:
    """Return whether the framework may differ from its profile. The built-in trainer cannot."""
    return not problem.framework.built_in


LINK_FACTORS = (0.5, 1.5, 2, 2.5, 3, 4, 5, 6.5, 8, 12)
KERNEL_FACTORS = (0.6, 1.3, 1.6, 2, 2.5, 3)

WHOLE_STEPS = Cause(
    section="cluster",
    setting="step_slowdown",
    subject="whole steps are",
    chance=0.06,
    factors=(0.35, 0.5, 0.7, 0.85, 1.2, 1.4, 1.7, 2, 2.5, 3.2, 4, 5, 7, 10),
)
CAUSES = (
    Cause(
        section="cluster",
        setting="nic_slowdown",
        subject="collectives across nodes are",
        chance=0.1,
        factors=LINK_FACTORS,
        spread=0.35,
        can_matter=_crosses_nodes,
    ),
    Cause(
        section="cluster",
        setting="link_slowdown",
        subject="collectives inside a node are",
        chance=0.06,
        factors=LINK_FACTORS,
        spread=0.4,
        can_matter=_has_links,
    ),
    Cause(
        section="cluster",
        setting="host_link_slowdown",
        subject="copies to and from the host are",
        chance=0.04,
        factors=KERNEL_FACTORS,
        spread=0.3,
        can_matter=_offloads,
    ),
    Cause(
        section="cluster",
        setting="launch_slowdown",
        subject="the host launches kernels",
        chance=0.1,
        factors=(0.25, 0.5, 1.5, 2, 2.5, 3, 4, 6),
        spread=0.35,
    ),
    Cause(
        section="cluster",
        setting="matmul_slowdown",
        subject="matmuls are",
        chance=0.03,
        factors=(1.3, 1.6, 2),
        spread=0.05,
    ),
    Cause(
        section="cluster",
        setting="attention_slowdown",
        subject="attention is",
        chance=0.04,
        factors=KERNEL_FACTORS,
        spread=0.2,
    ),
    Cause(
        section="cluster",
        setting="elementwise_slowdown",
        subject="elementwise kernels are",
        chance=0.04,
        factors=KERNEL_FACTORS,
        spread=0.4,
    ),
    WHOLE_STEPS,
    Cause(
        section="framework",
        setting="activation_factor",
        subject="activations are",
        chance=0.06,
        factors=(0.5, 0.7, 1.3, 1.6, 2),
        moves_memory=True,
        can_matter=_is_foreign,
    ),
    Cause(
        section="framework",
        setting="exposed_share",
        value=1.0,
        subject="the reduction of gradients does not overlap with compute",
        chance=0.03,
        can_matter=_has_links,
    ),
    Cause(
        section="framework",
        setting="shards_logits",
        value=False,
        subject="the logits are not sharded under tensor parallelism",
        chance=0.03,
        moves_memory=True,
        can_matter=_has_tp,
    ),
    Cause(
        section="framework",
        setting="in_place_loss",
        value=False,
        subject="the loss keeps fp32 copies of the logits",
        chance=0.03,
        moves_memory=True,
        can_matter=_is_foreign,
    ),
    Cause(
        section="framework",
        setting="fused_elementwise",
        value=False,
        subject="RoPE and the activation are not fused kernels",
        chance=0.03,
        moves_memory=True,
        can_matter=_is_foreign,
    ),
)


class Scenario(NamedTuple):
    """A cause at one strength, for which the recipes are estimated again."""

    cause: Cause
    factor: float


def _scenarios_of(cause: Cause) -> list[Scenario]:
    """Return the scenarios from which a cause's effect at any factor is interpolated."""
    if not cause.is_coefficient:
        return [Scenario(cause, 1)]
    # Overlap hides a slow link or host up to a point, so a large factor needs a point of its own.
    factors = (2, 6) if max(cause.factors) > 3 else (2,)
    return [Scenario(cause, factor) for factor in factors]


TIME_SCENARIOS = [scenario for cause in CAUSES for scenario in _scenarios_of(cause)]
MEMORY_SCENARIOS = [scenario for scenario in TIME_SCENARIOS if scenario.cause.moves_memory]


def effects_of(
    problem: Problem, recipes: Recipes, estimates: PriorEstimates
) -> tuple[Column, Column]:
    """Return the share by which each scenario raises each recipe's step time, and its memory."""
    time_effects = np.zeros((len(recipes), len(TIME_SCENARIOS)), np.float32)
    memory_effects = np.zeros((len(recipes), len(MEMORY_SCENARIOS)), np.float32)
    for column, scenario in enumerate(TIME_SCENARIOS):
        cause = scenario.cause
        changed = cause.applied_to(problem, scenario.factor)
        if changed == problem or not cause.can_matter(problem, recipes):
            continue
        if cause.moves_memory:
            again = estimate_recipes(changed, recipes)
            step_time_s = again.step_time_s
            memory_ratio = again.memory_use / estimates.memory_use
            memory_effects[:, MEMORY_SCENARIOS.index(scenario)] = memory_ratio - 1
        else:
            step_time_s = estimate_step_times_s(changed, recipes, estimates.host_bytes)
        time_effects[:, column] = step_time_s / estimates.step_time_s - 1
    return time_effects, memory_effects
