"""What the solver may change in one recipe, and the spans of layers that follow from that."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from autotune.priors.holdings import running_counts
from autotune.priors.pipeline import pools_of
from autotune.priors.rates import achieved_rates
from autotune.priors.solver.spans import Spans, cached_spans
from autotune.schema.cluster import Cluster
from autotune.schema.placement import placement_of
from autotune.schema.problem import Problem
from autotune.schema.recipe import Recipe

# A stage holds at most this many times its fair share of the layers, and so many more. Beyond that
# it would be slower than a fair stage that recomputes everything.
MOST_FAIR_SHARES = 1.5
MOST_FURTHER_LAYERS = 4


@dataclass(frozen=True, kw_only=True)
class Freedom:
    """What the user leaves open, and the framework can express."""

    layers: bool
    """Layers may move between stages."""
    empty_first: bool = True
    """The first chunk may hold only the embedding."""
    empty_last: bool = True
    """The last chunk may hold only the head."""
    recompute: Literal["each", "one_count", "fixed"]
    """Each chunk has its own count of recomputed layers, or all have one, or the recipe's stays."""
    recompute_none: bool = True
    """A recipe that needs no recompute may become one with `recompute=none`."""


@dataclass(frozen=True)
class Task:
    """One recipe whose stages are to be solved."""

    problem: Problem
    recipe: Recipe
    freedom: Freedom
    min_fit_probability: float
    memory_factor: float = 1.0
    """By how much earlier runs have corrected the prior's memory."""

    @cached_property
    def chunks_of_stages(self) -> list[tuple[range, ...]]:
        """The chunks that each stage has before it is solved."""
        chunks, pp = self.problem.chunks(self.recipe), self.recipe.pp
        return [chunks[stage::pp] for stage in range(pp)]

    @cached_property
    def running(self) -> np.ndarray:
        """The running counts of the layers, in the order in which spans cut them.

        That is stage by stage, and in a stage the order in which they are recomputed: the first
        layer of each chunk, then the second, and so on. Without interleaving it is the model's.
        """
        order = [
            chunk[place]
            for chunks in self.chunks_of_stages
            for place in range(max(map(len, chunks)))
            for chunk in chunks
            if place < len(chunk)
        ]
        in_model = running_counts(self.problem.workload.stack, self.recipe.bf16_last_layers)
        return np.vstack([in_model[0], np.diff(in_model, axis=0)[order].cumsum(axis=0)])

    @cached_property
    def spans(self) -> Spans:
        """The runs of layers that its stages may hold."""
        each_layer = np.diff(self.running, axis=0)
        # A row has a 1 for its kind, and one more in a later column if the layer stays in BF16.
        kinds = tuple((each_layer @ np.arange(1, each_layer.shape[1] + 1)).astype(int).tolist())
        if not self.moves_layers:
            sizes = tuple(sum(map(len, chunks)) for chunks in self.chunks_of_stages)
            return cached_spans(kinds, sizes, sizes)
        return cached_spans(kinds, self._fewest_layers, self._most_layers())

    @property
    def moves_layers(self) -> bool:
        """Whether layers may move, and there are enough for every chunk that needs one."""
        return self.freedom.layers and sum(self._fewest_layers) <= self.problem.model.layers

    @cached_property
    def _fewest_layers(self) -> tuple[int, ...]:
        fewest = [self.recipe.vpp] * self.recipe.pp
        fewest[0] -= self.freedom.empty_first
        fewest[-1] -= self.freedom.empty_last
        return tuple(fewest)

    def _most_layers(self) -> tuple[int, ...]:
        """Return each stage's limit. Its fair share follows its device's speed, or its memory."""
        cluster, recipe, layers = self.problem.cluster, self.recipe, self.problem.model.layers
        pools = pools_of(cluster)
        placement = placement_of(cluster, recipe.pp, recipe.stage_devices)
        strengths = np.array(
            [
                np.min([_speed_and_memory(pools[name]) for name in names or [None]], axis=0)
                for names in placement
            ]
        )
        shares = (strengths / strengths.sum(axis=0)).max(axis=1)
        most = (MOST_FAIR_SHARES * share * layers + MOST_FURTHER_LAYERS for share in shares)
        return tuple(min(layers, max(recipe.vpp, math.ceil(count))) for count in most)


def _speed_and_memory(pool: Cluster) -> tuple[float, float]:
    rates = achieved_rates(pool)
    flops_per_s = rates.peak_flops_per_s(pool.default_precision) * rates.gemm_efficiency
    return flops_per_s / pool.step_slowdown, pool.memory_bytes
