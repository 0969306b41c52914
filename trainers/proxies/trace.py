"""`trainer=trace`: one rank of each stage on fake tensors. It gives memory and collectives, on any CPU."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autotune.frameworks.legality import check_recipe
from autotune.rules.proxies import PROXY_MICRO_BATCHES, layer_kinds, untraceable
from autotune.rules.stages import chunk_layers
from autotune.schema.errors import BadInput
from autotune.schema.readings import Collective, StageTrace, Trace
from autotune.schema.run import Event, Rank, Run

from ..data import micro_batches
from ..failures import failure_of
from ..group import fake_process_group
from ..internals import fake_tensors, sends_held
from ..training import Batch
from .collectives import summed
from .depth import depths_for
from .fakes import FakeHost, attention_as_on, state_expert_counts
from .ledger import Entry, Ledger, NewPass, Segment, peaks_of
from .replay import replay_later_micro_batches
from .segments import Mark, MarkedTraining
from .shares import Shares

ADAMW_MOMENTS = 2


class _Step(NamedTuple):
    peaks: dict[Segment, Counter[str]]
    collectives: tuple[Collective, ...]
    shares: Shares


def trace(run: Run, rank: Rank) -> Iterator[Event]:
    """It needs no peers and no device, whatever the run's cluster is."""
    check_recipe(run.problem, run.recipe, for_trials=True)
    if reason := untraceable(run.problem, run.recipe):
        raise BadInput(f"A trace cannot follow {reason}.")
    if (
        torch.cuda.is_available()
    ):  # torch's optimizers ask the current GPU, and would open a context on the first
        torch.cuda.set_device(rank.device_index)
    try:
        yield Trace(
            stages=tuple(_trace_stage(run, *each) for each in _distinct_stages(run).items())
        )
    except Exception as error:
        yield failure_of(error)


def _distinct_stages(run: Run) -> dict[int, Sequence[range]]:
    """Of like stages, the earliest has the most in flight. Under zero_bubble the latest puts off the most."""
    problem, recipe = run.problem, run.recipe
    kinds = layer_kinds(problem, recipe)
    chunks = chunk_layers(problem.model, problem.job.seq_len, recipe.pp * recipe.vpp)
    alike: dict[object, list[int]] = {}
    for stage in range(recipe.pp):
        contents = tuple(
            tuple(kinds[number] for number in chunk) for chunk in chunks[stage :: recipe.pp]
        )
        alike.setdefault((stage == 0, stage == recipe.pp - 1, contents), []).append(stage)
    telling = {
        each[end] for each in alike.values() for end in (0, -(recipe.pp_schedule == "zero_bubble"))
    }
    return {stage: chunks[stage :: recipe.pp] for stage in sorted(telling)}


def _trace_stage(run: Run, stage: int, chunks: Sequence[range]) -> StageTrace:
    """With depth the peak moves, such as from the start of backward to its end. So each segment grows by itself."""
    depths, devices = (
        depths_for(chunks, layer_kinds(run.problem, run.recipe)),
        run.problem.cluster.devices,
    )
    with fake_process_group(stage * devices // run.recipe.pp, devices):
        base = _trace_step(run, depths.kept, {})
        deeper = [
            (_trace_step(run, depths.kept, each.repeats), each.times) for each in depths.deeper
        ]
    # What the shallow model has counts once, and each deeper one's difference from it so many times.
    terms = [(base, 1 - sum(times for _, times in deeper)), *deeper]

    def at_full_depth(segment: Segment) -> Counter[str]:
        total = Counter[str]()
        for step, times in terms:
            total.update({name: times * size for name, size in step.peaks[segment].items()})
        if run.recipe.zero == 1 and total["optimizer"]:
            total["optimizer"] = dealt_state_bytes
        return total

    dealt_state_bytes = ADAMW_MOMENTS * base.shares.most_dealt_bytes(
        [number for chunk in chunks for number in chunk]
    )
    fullest = max(map(at_full_depth, base.peaks), key=Counter.total)
    return StageTrace(
        stage=stage,
        memory_bytes={name: size for name, size in fullest.items() if size > 0},
        collectives=summed((each, times) for step, times in terms for each in step.collectives),
    )


def _trace_step(run: Run, kept: Sequence[int], repeats: Mapping[int, int]) -> _Step:
    def mark(mark: Mark) -> None:
        is_micro_batch = mark == ("forward", "embedding") and training.pipeline is None
        ledger.mark(mark, new_pass=is_micro_batch or mark.phase == "optimizer")

    cluster = run.problem.cluster
    training = MarkedTraining(
        run, torch.device("cpu"), {*kept, *repeats}, mark, host=FakeHost(cluster)
    )
    for chunk in training.chunks:
        state_expert_counts(chunk, run.recipe.micro_batch)
    batch: Batch = training.batch(1)
    with attention_as_on(cluster, training.chunks), fake_tensors(), sends_held():
        ledger = Ledger(training.meshes, on_gloo=cluster.platform == "cpu")
        with ledger.watching():
            training.materialize()
            ledger.mark(Mark("between"), new_pass=True)
            if training.pipeline is not None:
                replay_later_micro_batches(training.pipeline, ledger, run.recipe)
            else:
                parts = (
                    micro_batches(batch, run.recipe.micro_batch)
                    if isinstance(batch, Tensor)
                    else batch
                )
                batch = parts[:PROXY_MICRO_BATCHES]
            training.step(batch)
        entries, shares = ledger.close(), Shares(training)
    untraced = (
        0
        if run.recipe.pp > 1
        else max(0, run.problem.accumulation_steps(run.recipe) - PROXY_MICRO_BATCHES)
    )
    return _Step(peaks_of(entries, repeats), _collectives(entries, untraced), shares)


def _collectives(entries: list[Entry], more_micro_batches: int) -> tuple[Collective, ...]:
    """The micro-batches that were left out are as the second."""
    second, number, found = 3, 0, []  # after the build, the step's start and the first
    for entry in entries:
        number += isinstance(entry, NewPass)
        if isinstance(entry, Collective) and number:
            found.append((entry, 1 + more_micro_batches * (number == second)))
    return summed(found)
