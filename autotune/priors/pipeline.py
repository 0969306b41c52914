"""The stages of each recipe's pipeline, and the few that can be the slowest or the fullest."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import Layouts
from autotune.priors.mechanisms.pipeline_runtime import InFlight, PipelineRuntime
from autotune.priors.stages import Holding, Stage
from autotune.schema.recipe import Schedule
from autotune.workload.partition import StageSplit, partition
from autotune.workload.stack import Stack


@dataclass(frozen=True)
class PipelineLayout:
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
        """One row for each stage: its count of each kind of layer, then the same for BF16 ones."""
        return [
            _counts(
                self.stack,
                self.chunks(stage),
                self.bf16_last_layers,
                has_towers=stage == 0,
                has_head=stage == self.pp - 1,
            )
            for stage in range(self.pp)
        ]

    @cached_property
    def in_flight(self) -> list[InFlight]:
        """For each stage, the micro-batches that it holds if a step has enough of them."""
        if self.pp_schedule == "gpipe" and self.pp > 1:  # it runs all the forward passes first
            return [InFlight(np.inf, np.inf)] * self.pp
        sizes = ([len(chunk) for chunk in self.chunks(stage)] for stage in range(self.pp))
        return [
            self.runtime.in_flight(self.pp_schedule, self.pp, stage, its_sizes)
            for stage, its_sizes in enumerate(sizes)
        ]

    @cached_property
    def table(self) -> np.ndarray:
        """One row for each stage: its number, its micro-batches in flight and its `counts`."""
        stages = range(self.pp)
        return np.array([(stage, *self.in_flight[stage], *self.counts[stage]) for stage in stages])

    @cached_property
    def slowest_candidates(self) -> list[int]:
        """The last stage, which has the head, and those that may have more work than all others."""
        return [*_undominated(dict(enumerate(self.counts[:-1]))), self.pp - 1]

    def fullest_candidates(self, micro_batches: int) -> list[int]:
        """Return the two ends, and the stages between that may need more memory than the others."""
        if self.pp <= 2:
            return list(range(self.pp))
        demands = {}
        for stage in range(1, self.pp - 1):
            in_flight = self.in_flight[stage].most
            of_schedule = self.runtime.demands(self.pp_schedule, stage, in_flight, micro_batches)
            demands[stage] = [*self.counts[stage], *of_schedule]
        return [0, *_undominated(demands), self.pp - 1]


def _undominated(figures: Mapping[int, Sequence[float]]) -> list[int]:
    """Return the stages that exceed each earlier one in some figure."""
    kept: list[int] = []
    for stage, own in figures.items():
        if all(any(map(operator.gt, own, figures[earlier])) for earlier in kept):
            kept.append(stage)
    return kept


def stage_at(layouts: Layouts, index: int) -> Stage:
    """Return the stage with this number, which every recipe must have."""
    pipelines, mixes = _pipelines(layouts)
    return _stages(layouts, [pipeline.table[[index]] for pipeline in pipelines], mixes)[0]


def slowest_candidates(layouts: Layouts) -> list[Stage]:
    """Return some stages among which is each recipe's slowest."""
    pipelines, mixes = _pipelines(layouts)
    tables = [pipeline.table[pipeline.slowest_candidates] for pipeline in pipelines]
    return _stages(layouts, tables, mixes)


def fullest_candidates(layouts: Layouts) -> list[Stage]:
    """Return stage 0, and then the others that may need the most memory."""
    pipelines, mixes = _pipelines(layouts)
    # These also depend on the count of micro-batches, so one number encodes it with the pipeline.
    codes = np.asarray(layouts.micro_batches, int) * len(pipelines) + mixes
    distinct_codes, mixes = np.unique(codes, return_inverse=True)
    tables = []
    for code in distinct_codes.tolist():
        micro_batches, place = divmod(code, len(pipelines))
        pipeline = pipelines[place]
        tables.append(pipeline.table[pipeline.fullest_candidates(micro_batches)])
    return _stages(layouts, tables, mixes)


def all_layers(layouts: Layouts) -> list[Holding]:
    """Return what all the stages hold together."""
    stack = layouts.problem.workload.stack
    counts_of = partial(_counts, stack, [range(len(stack.layers))], has_towers=True, has_head=True)
    return _holdings(stack, layouts.for_each_mix(("bf16_last_layers",), counts_of))


_cached_pipeline = lru_cache(maxsize=4096)(PipelineLayout)


def _pipelines(layouts: Layouts) -> tuple[list[PipelineLayout], Column]:
    """Return the distinct pipelines of the recipes, and the place of each recipe's among them."""
    problem, recipes = layouts.problem, layouts.recipes
    stack, seq_len = problem.workload.stack, problem.job.seq_len
    split: StageSplit = "flops" if layouts.native_code else problem.framework.stage_split
    shared = stack, split, seq_len, layouts.pipeline_runtime
    fields = ("pp", "vpp", "pp_schedule", "bf16_last_layers")
    rows, mixes = recipes.distinct(fields)
    return [_cached_pipeline(*shared, **recipes.row(row, fields)) for row in rows], mixes


def _stages(layouts: Layouts, tables: Sequence[np.ndarray], mixes: Column) -> list[Stage]:
    """Return the stages in the rows of each recipe's table. A short table repeats its last row."""
    stages = []
    for place in range(max(map(len, tables))):
        rows = np.array([table[min(place, len(table) - 1)] for table in tables])
        index, in_flight, at_head, *counts = rows[0] if len(rows) == 1 else rows.T[:, mixes]
        stage = Stage(
            layouts=layouts,
            cluster=layouts.problem.cluster,
            index=index,
            holdings=_holdings(layouts.problem.workload.stack, counts),
            in_flight=np.minimum(layouts.micro_batches, in_flight),
            in_flight_at_head=np.minimum(layouts.micro_batches, at_head),
        )
        stages.append(stage)
    return stages


def _counts(
    stack: Stack,
    chunks: Iterable[range],
    bf16_last_layers: int,
    *,
    has_towers: bool,
    has_head: bool,
) -> list[int]:
    kinds = len(stack.layer_counts)
    layers, bf16_layers = [0] * kinds, [0] * kinds
    for chunk in chunks:
        for number in chunk:
            kind = stack.kind_numbers[number]
            layers[kind] += 1
            if number >= len(stack.layers) - bf16_last_layers:
                bf16_layers[kind] += 1
    for kind, (layer, count) in enumerate(stack.layer_counts.items()):
        if has_towers and layer.tower:
            layers[kind] = count
        if has_head and layer in stack.mtp_layers:
            layers[kind] = count
    return layers + bf16_layers


def _holdings(stack: Stack, counts: Sequence[Column]) -> list[Holding]:
    kinds = len(stack.layer_counts)
    return [
        Holding(layer, counts[kind], counts[kinds + kind])
        for kind, layer in enumerate(stack.layer_counts)
    ]
