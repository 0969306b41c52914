"""One recipe's memory and time, category by category."""

from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from autotune.priors.columns import Recipes, Tally, as_float
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import Activations
from autotune.priors.memory.peak import StageMemory
from autotune.priors.pipeline import stage_on_each_pool
from autotune.priors.rates import achieved_rates, overheads
from autotune.priors.time.step import TIME_CATEGORIES, stage_times_s, step_time
from autotune.priors.time.work import step_work
from autotune.schema.cluster import Cluster
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe
from autotune.schema.technique_passes import model_flops_per_token

MEMORY_CATEGORIES = (
    *("weights", "gradients", "optimizer", "reference", "vllm", "activations"),
    *("logits", "kv_cache", "gathered", "buffers", "reserve"),
)


@dataclass(frozen=True)
class StageAccount:
    """What one pipeline stage holds at its peak, and how long it works on a micro-batch.

    A stage on several pools has the memory of the smallest device and the time of the slowest.
    """

    layers: int
    micro_batches_in_flight: float
    memory_bytes: dict[str, float]
    recomputed_layers: int
    device: str
    """The device, or on a mixed cluster the pools, joined by +."""
    limit_bytes: int
    """The device's memory."""
    context_bytes: float
    """What the driver and the collectives take beside the peak."""
    micro_batch_s: float
    """The forward and backward pass of one micro-batch, without the sends between stages."""

    @property
    def peak_bytes(self) -> float:
        """The sum of all categories."""
        return sum(self.memory_bytes.values())


@dataclass(frozen=True)
class Account:
    """The memory of every stage, and the time of a step."""

    stages: list[StageAccount]
    time_s: dict[str, float]

    @property
    def context_bytes(self) -> float:
        """What the driver and the collectives take beside the highest peak."""
        return self.fullest.context_bytes

    @property
    def fullest(self) -> StageAccount:
        """The stage with the highest peak."""
        return max(self.stages, key=lambda stage: stage.peak_bytes)


def account_of(problem: Problem, recipe: Recipe) -> Account:
    """Return where a recipe's memory and time go."""
    layouts = Layouts(problem, Recipes.of([recipe]))
    activations = Activations(layouts)
    recomputed = [len(chunk) for chunk in problem.recomputed(recipe)]
    on_pools = [stage_on_each_pool(layouts, index) for index in range(recipe.pp)]
    memories = [[StageMemory(stage, activations) for stage in stages] for stages in on_pools]
    host_bytes = max(
        as_float(memory.host_bytes) * memory.stage.cluster.devices_on_a_node
        for memory in chain(*memories)
    )
    work = step_work(layouts, list(chain(*on_pools)), np.float64(host_bytes))
    times_s = map(as_float, stage_times_s(work, overheads(problem)))

    accounts = []
    for index, on_each_pool in enumerate(memories):
        memory = min(on_each_pool, key=lambda memory: as_float(memory.capacity_bytes))
        stage, limit_bytes = memory.stage, memory.stage.cluster.memory_bytes
        account = StageAccount(
            layers=round(stage.layers),
            micro_batches_in_flight=float(stage.in_flight),
            memory_bytes=_by_category(memory.at_peak(), MEMORY_CATEGORIES),
            recomputed_layers=sum(recomputed[index :: recipe.pp]),
            device="+".join(_name_of(problem, one.stage.cluster) for one in on_each_pool),
            limit_bytes=limit_bytes,
            context_bytes=limit_bytes - as_float(memory.capacity_bytes),
            micro_batch_s=max(islice(times_s, len(on_each_pool))),
        )
        accounts.append(account)
    return Account(accounts, _by_category(step_time(work, overheads(problem)), TIME_CATEGORIES))


def _name_of(problem: Problem, pool: Cluster) -> str:
    return str(pool.name) if problem.cluster.pools else pool.device


def speed_of_light_s(problem: Problem, recipe: Recipe) -> float:
    """Return a step's time if every device did only the model's FLOPs, at its dense peak."""
    can_emulate = problem.framework.model_code == "native"
    precision = problem.multiplies_in(recipe) if can_emulate else recipe.precision
    peak_flops_per_s = achieved_rates(problem.cluster).peak_flops_per_s(precision)
    flops = model_flops_per_token(problem, recipe) * problem.job.tokens_per_step
    return flops / (peak_flops_per_s * problem.cluster.devices)


def _by_category(tally: Tally, categories: tuple[str, ...]) -> dict[str, float]:
    assert tally.keys() <= set(categories)
    return {name: max(0.0, as_float(tally.get(name, 0.0))) for name in categories}
