"""The stages of each recipe's pipeline, and the few that can be the slowest or the fullest."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import Layouts
from autotune.priors.mechanisms.pipeline_runtime import PipelineRuntime
from autotune.priors.stages import Holding, Stage
from autotune.schema.recipe import Schedule
from autotune.workload.partition import StageSplit, partition
from autotune.workload.stack import Stack


@dataclass(frozen=True)
class Pipeline:
    """One way to lay a stack out over stages. Many recipes share one."""

    stack: Stack
    split: StageSplit
    seq_len: int
    runtime: PipelineRuntime
    pp: int
    vpp: int
    pp_schedule: Schedule
    bf16_last_layers: int

    def chunks(self, stage: int) -> tuple[range, ...]:
        """Return the numbers of the layers in each of a stage's chunks."""
        return partition(self.stack, self.pp * self.vpp, self.split, self.seq_len)[stage :: self.pp]

    @cached_property
    def counts(self) -> list[list[int]]:
        """For each stage, its layers of each kind, and then those of each that stay in BF16."""
        return [
            _counts(self.stack, self.chunks(stage), self.bf16_last_layers)
            for stage in range(self.pp)
        ]

    @cached_property
    def slowest_candidates(self) -> list[int]:
        """The last stage, which has the head, and those that may have more work than all others."""
        return [*self._undominated(range(self.pp - 1)), self.pp - 1]

    @cached_property
    def fullest_candidates(self) -> list[int]:
        """The two ends, and the stages between that may need more memory than all earlier ones.

        The earlier a stage is, the more micro-batches it has in flight.
        """
        if self.pp <= 2 or self.runtime.fills_later_stages:
            return list(range(self.pp))
        return [0, *self._undominated(range(1, self.pp - 1)), self.pp - 1]

    def _undominated(self, stages: Iterable[int]) -> list[int]:
        """Return the stages that hold more of some kind of layer than each earlier one."""
        kept: list[int] = []
        for stage in stages:
            if all(self._holds_more(stage, earlier) for earlier in kept):
                kept.append(stage)
        return kept

    def _holds_more(self, stage: int, other: int) -> bool:
        pairs = zip(self.counts[stage], self.counts[other], strict=True)
        return any(count > others for count, others in pairs)


def stage_at(layouts: Layouts, index: int) -> Stage:
    """Return the stage with this number, which every recipe must have."""
    return _stages(layouts, lambda pipeline: [index])[0]


def slowest_candidates(layouts: Layouts) -> list[Stage]:
    """Return some stages among which is each recipe's slowest."""
    return _stages(layouts, lambda pipeline: pipeline.slowest_candidates)


def fullest_candidates(layouts: Layouts) -> list[Stage]:
    """Return stage 0, and then the others that may need the most memory."""
    return _stages(layouts, lambda pipeline: pipeline.fullest_candidates)


def all_layers(layouts: Layouts) -> list[Holding]:
    """Return what all the stages hold together."""
    stack = layouts.problem.workload.stack
    counts_of = partial(_counts, stack, [range(len(stack.layers))])
    return _holdings(stack, layouts.for_each_mix(("bf16_last_layers",), counts_of))


def _stages(layouts: Layouts, choose: Callable[[Pipeline], list[int]]) -> list[Stage]:
    """Return the chosen stages of every recipe. One with fewer than the others repeats its last."""
    problem, recipes = layouts.problem, layouts.recipes
    stack = problem.workload.stack
    fields = ("pp", "vpp", "pp_schedule", "bf16_last_layers")
    rows, mixes = recipes.distinct(fields)
    shared = stack, problem.framework.stage_split, problem.job.seq_len, layouts.pipeline_runtime
    pipelines = [_cached_pipeline(*shared, **recipes.row(row, fields)) for row in rows]
    chosen = [choose(pipeline) for pipeline in pipelines]

    stages = []
    for place in range(max(map(len, chosen))):
        table = np.array(
            [
                _figures(pipeline, indices[min(place, len(indices) - 1)])
                for pipeline, indices in zip(pipelines, chosen, strict=True)
            ]
        )
        index, in_flight, at_head, *counts = table[0] if len(rows) == 1 else table.T[:, mixes]
        stage = Stage(
            layouts=layouts,
            cluster=problem.cluster,
            index=index,
            holdings=_holdings(stack, counts),
            in_flight=np.minimum(layouts.micro_batches, in_flight),
            in_flight_at_head=np.minimum(layouts.micro_batches, at_head),
        )
        stages.append(stage)
    return stages


_cached_pipeline = lru_cache(maxsize=4096)(Pipeline)


@lru_cache(maxsize=2**14)
def _figures(pipeline: Pipeline, stage: int) -> tuple[float, ...]:
    """Return a stage's number, its micro-batches in flight and its counts of layers, as one row."""
    sizes = [len(chunk) for chunk in pipeline.chunks(stage)]
    in_flight = pipeline.runtime.in_flight(pipeline.pp_schedule, pipeline.pp, stage, sizes)
    if pipeline.pp_schedule == "gpipe" and pipeline.pp > 1:  # it runs all the forward passes first
        return stage, np.inf, np.inf, *pipeline.counts[stage]
    return stage, *in_flight, *pipeline.counts[stage]


def _counts(stack: Stack, chunks: Iterable[range], bf16_last_layers: int) -> list[int]:
    kinds = len(stack.layer_counts)
    layers, bf16_layers = [0] * kinds, [0] * kinds
    for chunk in chunks:
        for number in chunk:
            kind = stack.kind_numbers[number]
            layers[kind] += 1
            if number >= len(stack.layers) - bf16_last_layers:
                bf16_layers[kind] += 1
    return layers + bf16_layers


def _holdings(stack: Stack, counts: Sequence[Column]) -> list[Holding]:
    kinds = len(stack.layer_counts)
    return [
        Holding(layer, counts[kind], counts[kinds + kind])
        for kind, layer in enumerate(stack.layer_counts)
    ]
