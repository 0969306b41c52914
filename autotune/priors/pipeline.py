"""The stages of each recipe's pipeline, and the few that can be the slowest or the fullest."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from autotune.priors.columns import Column, Recipes
from autotune.priors.holdings import Holding, holdings_of, layer_counts, running_counts
from autotune.priors.layouts import PIPELINE_FIELDS, Layouts
from autotune.priors.mechanisms.pipeline_runtime import InFlight, PipelineRuntime
from autotune.priors.stages import Stage
from autotune.schema.cluster import Cluster
from autotune.schema.placement import Placement, placement_of
from autotune.schema.pools import device_flops_per_s
from autotune.schema.recipe import Schedule
from autotune.schema.stages import stage_counts
from autotune.workload.stack import Stack


@dataclass(frozen=True, kw_only=True)
class PipelineLayout:
    """One way to lay a stack out over stages. Many recipes share one."""

    stack: Stack
    runtime: PipelineRuntime
    pp_schedule: Schedule
    bf16_last_layers: int
    chunks: tuple[range, ...]
    """The numbers of the layers in each chunk. Chunk i lies on stage i mod pp."""
    recomputed: tuple[int, ...] | None
    """How many layers each chunk recomputes, if the recipe says so chunk by chunk."""
    placement: Placement
    has_own_split: bool
    """Its stages are not the framework's, or lie on unlike pools."""

    @property
    def pp(self) -> int:
        """The number of stages."""
        return len(self.placement)

    @cached_property
    def counts(self) -> np.ndarray:
        """One row for each stage, with the counts that `holdings_of` reads."""
        running = running_counts(self.stack, self.bf16_last_layers)
        starts, stops = np.array([(chunk.start, chunk.stop) for chunk in self.chunks]).T

        def by_stage(firsts: np.ndarray) -> np.ndarray:
            by_chunk: np.ndarray = running[stops] - running[firsts]
            return np.asarray(by_chunk.reshape(-1, self.pp, running.shape[1]).sum(axis=0))

        stages = np.arange(self.pp)
        return layer_counts(
            self.stack,
            held=by_stage(starts),
            stored=None if self.recomputed is None else by_stage(starts + self.recomputed),
            is_first=stages == 0,
            is_last=stages == self.pp - 1,
        )

    @cached_property
    def in_flight(self) -> list[InFlight]:
        """For each stage, the micro-batches that it holds if a step has enough of them."""
        if self.pp_schedule == "gpipe" and self.pp > 1:  # it runs all the forward passes first
            return [InFlight(np.inf, np.inf)] * self.pp
        sizes = [len(chunk) for chunk in self.chunks]
        return [
            self.runtime.in_flight(self.pp_schedule, self.pp, stage, sizes[stage :: self.pp])
            for stage in range(self.pp)
        ]

    @cached_property
    def table(self) -> np.ndarray:
        """One row for each stage, as `stage_of` reads it."""
        parts = [len(names) if len(set(names)) > 1 else 1 for names in self.placement]
        return np.column_stack([np.arange(self.pp), parts, self.in_flight, self.counts])

    def stages_on(self, pool: str | None) -> list[int]:
        """Return the stages with a replica on this pool. None stands for the whole cluster."""
        return [stage for stage, names in enumerate(self.placement) if pool in (None, *names)]

    def slowest_candidates(self, pool: str | None) -> list[int]:
        """Return a pool's last stage, and those that may have more work than all its others."""
        *others, last = self.stages_on(pool)
        return [*_undominated(others, self._loads.__getitem__), last]

    def fullest_candidates(self, pool: str | None, micro_batches: int) -> list[int]:
        """Return a pool's two ends, and the stages between that may need more than the others."""
        stages = self.stages_on(pool)
        if len(stages) <= 2:
            return stages

        def demands(stage: int) -> list[float]:
            in_flight = self.in_flight[stage].most
            of_schedule = self.runtime.demands(self.pp_schedule, stage, in_flight, micro_batches)
            return [*self._loads[stage], *of_schedule]

        return [stages[0], *_undominated(stages[1:-1], demands), stages[-1]]

    def heaviest_candidates(self, pool: str | None) -> list[int]:
        """Return the stages of a pool whose work on their weights a step may wait for.

        Under the framework's own split that is the first, which ends its backward last.
        """
        if not self.has_own_split:
            return [0]

        def figures(stage: int) -> list[float]:
            is_spread = len(set(self.placement[stage])) > 1
            return [*self._loads[stage], stage == self.pp - 1, is_spread]

        return _undominated(self.stages_on(pool), figures)

    @cached_property
    def _loads(self) -> list[list[float]]:
        """For each stage, the counts that its time and its memory grow with."""
        counts = self.counts
        if self.recomputed is not None:
            held, stored = np.hsplit(counts, 2)
            counts = np.hstack([held - stored, stored])
        loads: list[list[float]] = counts.tolist()
        return loads


def _undominated(stages: Iterable[int], figures_of: Callable[[int], Sequence[float]]) -> list[int]:
    """Return the stages that exceed each earlier one in some figure."""
    kept: dict[int, Sequence[float]] = {}
    for stage in stages:
        own = figures_of(stage)
        if all(any(map(operator.gt, own, earlier)) for earlier in kept.values()):
            kept[stage] = own
    return list(kept)


def pools_of(cluster: Cluster) -> dict[str | None, Cluster]:
    """Return each pool by its name. A cluster of one kind is one pool without a name."""
    if not cluster.pools:
        return {None: cluster}
    return {name: cluster.pool(name) for name in cluster.pool_names}


def states_its_stages(recipes: Recipes) -> Column:
    """Return whether each recipe states the layers or the recompute of each stage."""
    return ~(recipes.have("stage_layers", None) & recipes.have("stage_recompute", None))


def stage_at(layouts: Layouts, index: int) -> Stage:
    """Return the stage with this number, on the first of its pools."""
    return stage_on_each_pool(layouts, index)[0]


def stage_on_each_pool(layouts: Layouts, index: int) -> list[Stage]:
    """Return a stage once for each of its pools. Every recipe must have it, and on those pools."""
    pipelines, mixes = pipelines_of(layouts)
    tables = [pipeline.table[[index]] for pipeline in pipelines]
    return [
        _stages(layouts, pool, tables, mixes)[0]
        for name, pool in pools_of(layouts.problem.cluster).items()
        if index in pipelines[0].stages_on(name)
    ]


def slowest_candidates(layouts: Layouts) -> list[Stage]:
    """Return some stages among which is each recipe's slowest."""
    return _chosen_stages(layouts, PipelineLayout.slowest_candidates)


def heaviest_candidates(layouts: Layouts) -> list[Stage]:
    """Return some stages among which is the one that spends the longest on its weights."""
    return _chosen_stages(layouts, PipelineLayout.heaviest_candidates)


def fullest_candidates(layouts: Layouts) -> list[Stage]:
    """Return the first stage, the last, and the others that may need the most memory."""
    pipelines, mixes = pipelines_of(layouts)
    # These also depend on the count of micro-batches, so one number encodes it with the pipeline.
    codes = np.asarray(layouts.micro_batches, int) * len(pipelines) + mixes
    distinct_codes, mixes = np.unique(codes, return_inverse=True)
    stages = []
    for name, pool in pools_of(layouts.problem.cluster).items():
        tables = []
        for code in distinct_codes.tolist():
            micro_batches, place = divmod(code, len(pipelines))
            pipeline = pipelines[place]
            tables.append(pipeline.table[pipeline.fullest_candidates(name, micro_batches)])
        stages += _stages(layouts, pool, tables, mixes)
    return stages


def layers_by_pool(layouts: Layouts) -> list[tuple[Cluster, list[Holding], Column]]:
    """Return each pool, what its stages hold together, and whether it has the head.

    A stage that lies on several pools counts for the slowest of them.
    """
    pipelines, mixes = pipelines_of(layouts)
    pools = pools_of(layouts.problem.cluster)

    def slowest(names: Sequence[str]) -> str | None:
        return min(names, key=lambda name: device_flops_per_s(pools[name]), default=None)

    found = []
    for name, pool in pools.items():
        rows = []
        for pipeline in pipelines:
            is_here = np.array([name is None or slowest(on) == name for on in pipeline.placement])
            rows.append(np.append(is_here[-1], is_here @ pipeline.counts))
        has_head, *counts = _as_columns(rows, mixes)
        found.append((pool, holdings_of(layouts.problem.workload.stack, counts), has_head > 0))
    return found


def pipelines_of(layouts: Layouts) -> tuple[list[PipelineLayout], Column]:
    """Return the distinct pipelines of the recipes, and the place of each recipe's among them."""
    rows, mixes = layouts.pipeline_mixes
    recipes = layouts.recipes
    return [_pipeline(layouts, **recipes.row(row, PIPELINE_FIELDS)) for row in rows], mixes


_cached_pipeline = lru_cache(maxsize=4096)(PipelineLayout)


def _pipeline(
    layouts: Layouts,
    pp: int,
    vpp: int,
    pp_schedule: Schedule,
    bf16_last_layers: int,
    stage_devices: str | None,
    stage_layers: str | None,
    stage_recompute: str | None,
) -> PipelineLayout:
    problem = layouts.problem
    chunks = problem.split_layers(pp * vpp, stage_layers)
    is_stated = stage_layers is not None and chunks != problem.split_layers(pp * vpp, None)
    return _cached_pipeline(
        stack=problem.workload.stack,
        runtime=layouts.pipeline_runtime,
        pp_schedule=pp_schedule,
        bf16_last_layers=bf16_last_layers,
        chunks=chunks,
        recomputed=None if stage_recompute is None else stage_counts(stage_recompute),
        placement=placement_of(problem.cluster, pp, stage_devices),
        has_own_split=is_stated or bool(problem.cluster.pools),
    )


def _chosen_stages(
    layouts: Layouts, choose: Callable[[PipelineLayout, str | None], list[int]]
) -> list[Stage]:
    """Return the stages that a method of a pipeline picks on each pool."""
    pipelines, mixes = pipelines_of(layouts)
    stages = []
    for name, pool in pools_of(layouts.problem.cluster).items():
        tables = [pipeline.table[choose(pipeline, name)] for pipeline in pipelines]
        stages += _stages(layouts, pool, tables, mixes)
    return stages


def _stages(
    layouts: Layouts, pool: Cluster, tables: Sequence[np.ndarray], mixes: Column
) -> list[Stage]:
    """Return the stages in the rows of each recipe's table. A short table repeats its last row."""
    stages = []
    for place in range(max(map(len, tables))):
        rows = [table[min(place, len(table) - 1)] for table in tables]
        stages.append(stage_of(layouts, pool, _as_columns(rows, mixes)))
    return stages


def stage_of(layouts: Layouts, pool: Cluster, columns: Sequence[Column]) -> Stage:
    """Return a stage from its number, its parts, its two figures in flight, and its counts."""
    index, parts, in_flight, at_head, *counts = columns
    return Stage(
        layouts=layouts,
        cluster=pool,
        index=index,
        parts=parts,
        holdings=holdings_of(layouts.problem.workload.stack, counts),
        in_flight=np.minimum(layouts.micro_batches, in_flight),
        in_flight_at_head=np.minimum(layouts.micro_batches, at_head),
    )


def _as_columns(rows: Sequence[np.ndarray], mixes: Column) -> list[Column]:
    """Return each recipe's row as columns. One that is 0 throughout, as most are, is a scalar."""
    table = np.array(rows, float)
    if len(table) == 1:
        return list(table[0])
    return [column[mixes] if column.any() else column[0] for column in table.T]
