"""`trainer=trace` runs one rank of each stage on fake tensors, on any CPU.

It gives each stage's peak memory and its collectives.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from autotune.frameworks.legality import check_recipe
from autotune.rules.proxies import PROXY_MICRO_BATCHES, layer_kinds, untraceable
from autotune.schema.errors import BadInput
from autotune.schema.readings import Collective, Reserve, StageTrace, Trace
from autotune.schema.run import Event, Rank, Run

from ..failures import failure_of
from ..group import fake_process_group
from ..internals.dispatch import fake_tensors
from ..internals.pipelining import sends_held
from ..training import Batch, as_micro_batches
from .collectives import summed
from .depth import Depths, depths_for
from .fakes import FakeHost, attention_as_on, state_expert_counts
from .ledger import Entry, Ledger, NewPass, Segment, peaks_of
from .replay import replay_later_micro_batches
from .reserve import reserve_of
from .segments import Mark, MarkedTraining
from .shares import Shares
from .whole_stage import Change, WholeStage, changes_of

ADAMW_MOMENTS = 2
# A ledger's passes are the build, the start of the step, and then the micro-batches.
SECOND_MICRO_BATCH_PASS = 3
# The first step makes the optimizer's state, and the cache has mostly settled by the third.
REPLAYED_STEPS = 3
# Only a pipeline with hundreds of micro-batches has more in a step. So many take a few seconds.
MOST_REPLAYED_REQUESTS = 200_000


class TracedStep(NamedTuple):
    """This is what one step with a few layers showed."""

    peaks: dict[Segment, Counter[str]]
    collectives: tuple[Collective, ...]
    changes: Sequence[Change] = ()
    shares: Shares | None = None
    """Only ZeRO-1 needs them."""


TraceStep = Callable[[Run, Sequence[int], Mapping[int, int]], TracedStep]
"""It traces one step of this rank, with the kept layers and those that repeat one of them."""


def trace(run: Run, rank: Rank) -> Iterator[Event]:
    """Yield the run's Trace. This needs no peers and no device, whatever the run's cluster is."""
    return run_trace(run, rank, _trace_step)


def run_trace(run: Run, rank: Rank, trace_step: TraceStep) -> Iterator[Event]:
    """Yield the Trace that follows from a trainer's steps at a few depths."""
    check_recipe(run.problem, run.recipe, for_trials=True)
    if reason := untraceable(run.problem, run.recipe):
        raise BadInput(f"A trace cannot follow {reason}.")
    if torch.cuda.is_available():
        # Torch's optimizers ask the current GPU, and would open a context on the first.
        torch.cuda.set_device(rank.device_index)
    try:
        stages = _distinct_stages(run).items()
        traces = [_trace_stage(run, stage, chunks, trace_step) for stage, chunks in stages]
        yield Trace(stages=tuple(traces))
    except Exception as error:
        yield failure_of(error)


def _distinct_stages(run: Run) -> dict[int, Sequence[range]]:
    """Return the stages that may have the highest peak, each with its chunks of layers."""
    problem, recipe = run.problem, run.recipe
    kinds = layer_kinds(problem, recipe)
    all_chunks = problem.chunks(recipe, "flops")
    chunks_by_stage = [all_chunks[stage :: recipe.pp] for stage in range(recipe.pp)]
    pools = problem.stage_pools(recipe)

    stages_by_contents: dict[object, list[int]] = defaultdict(list)
    for stage, chunks in enumerate(chunks_by_stage):
        layers = tuple(tuple(kinds[number] for number in chunk) for chunk in chunks)
        stages_by_contents[stage == 0, stage == recipe.pp - 1, layers, pools[stage]].append(stage)

    # Of equal stages, the earliest holds the most micro-batches at once. Under zero_bubble, the
    # latest puts off the most weight gradients.
    chosen = {stages[0] for stages in stages_by_contents.values()}
    if recipe.pp_schedule == "zero_bubble":
        chosen |= {stages[-1] for stages in stages_by_contents.values()}
    return {stage: chunks_by_stage[stage] for stage in sorted(chosen)}


def _trace_stage(
    run: Run, stage: int, chunks: Sequence[range], trace_step: TraceStep
) -> StageTrace:
    """Trace a stage at a few depths, and extrapolate to all its layers.

    With depth the peak moves, such as from the start of backward to its end. So each segment is
    extrapolated by itself.
    """
    depths = depths_for(chunks, layer_kinds(run.problem, run.recipe))
    devices = run.problem.cluster.devices
    with fake_process_group(stage * devices // run.recipe.pp, devices):
        base = trace_step(run, depths.kept, {})
        deeper = [
            (trace_step(run, depths.kept, more.repeats), more.times) for more in depths.deeper
        ]
    # The base counts once, and each deeper step's difference from it so many times.
    terms = [(base, 1 - sum(times for _, times in deeper)), *deeper]
    all_layers = [number for chunk in chunks for number in chunk]
    zero1_state_bytes = 0
    if run.recipe.zero == 1 and base.shares:
        zero1_state_bytes = ADAMW_MOMENTS * base.shares.most_owned_bytes(all_layers)

    def at_full_depth(segment: Segment) -> Counter[str]:
        total = Counter[str]()
        for step, times in terms:
            total.update({name: times * size for name, size in step.peaks[segment].items()})
        if zero1_state_bytes and total["optimizer"]:
            total["optimizer"] = zero1_state_bytes
        return total

    peak = max(map(at_full_depth, base.peaks), key=Counter.total)
    weighted = [(collective, times) for step, times in terms for collective in step.collectives]
    return StageTrace(
        stage=stage,
        memory_bytes={name: size for name, size in peak.items() if size > 0},
        collectives=summed(weighted),
        reserve=_replayed_reserve(run, base, [step for step, _ in deeper], depths),
    )


def _replayed_reserve(
    run: Run, base: TracedStep, deeper: Sequence[TracedStep], depths: Depths
) -> Reserve | None:
    """Return what a GPU's allocator adds to the whole stage, unless that takes too long to find."""
    if run.problem.cluster.platform == "cpu":
        return None
    stage = WholeStage(base.changes, [step.changes for step in deeper], depths.deeper)
    if len(stage) > MOST_REPLAYED_REQUESTS:
        return None
    expandable = run.problem.framework.expandable_segments
    return reserve_of(stage.requests(REPLAYED_STEPS), expandable=expandable)


def _trace_step(run: Run, kept: Sequence[int], repeats: Mapping[int, int]) -> TracedStep:
    """Trace one step of this rank, with the `kept` layers and those in `repeats`."""

    def mark(mark: Mark) -> None:
        starts_micro_batch = mark == ("forward", "embedding") and training.pipeline is None
        ledger.mark(mark, new_pass=starts_micro_batch or mark.phase == "optimizer")

    cluster, recipe = run.problem.cluster, run.recipe
    layers = {*kept, *repeats}
    training = MarkedTraining(run, torch.device("cpu"), layers, mark, host=FakeHost(cluster))
    for chunk in training.chunks:
        state_expert_counts(chunk, recipe.micro_batch)
    batch: Batch = training.batch(1)
    with attention_as_on(cluster, training.chunks), fake_tensors(), sends_held():
        ledger = Ledger(training.meshes, on_gloo=cluster.platform == "cpu")
        with ledger.watching():
            training.materialize()
            ledger.mark(Mark("between"), new_pass=True)
            if training.pipeline is not None:
                replay_later_micro_batches(training.pipeline, ledger, recipe)
            else:
                parts = as_micro_batches(batch, recipe.micro_batch)
                batch = parts[:PROXY_MICRO_BATCHES]
            training.step(batch)
        entries = ledger.close()
        shares = Shares(training)
    untraced = 0
    if recipe.pp == 1:
        untraced = max(0, run.problem.accumulation_steps(recipe) - PROXY_MICRO_BATCHES)
    collectives = step_collectives(entries, untraced)
    return TracedStep(peaks_of(entries, repeats), collectives, changes_of(entries), shares)


def step_collectives(entries: list[Entry], untraced_micro_batches: int) -> tuple[Collective, ...]:
    """Return the step's collectives. Each micro-batch that was left out counts as the second."""
    weighted = []
    pass_number = 0
    for entry in entries:
        if isinstance(entry, NewPass):
            pass_number += 1
        elif isinstance(entry, Collective) and pass_number > 0:
            is_repeated = pass_number == SECOND_MICRO_BATCH_PASS
            weighted.append((entry, 1 + untraced_micro_batches if is_repeated else 1))
    return summed(weighted)
