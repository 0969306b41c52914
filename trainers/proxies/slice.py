"""`trainer=slice` times one rank's share of a few layers and both ends, on one device."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune.rules.proxies import PROXY_MICRO_BATCHES, layer_kinds, slice_layers, without_backward
from autotune.schema.readings import Collective, Cost, LayerKind, Part, Slice
from autotune.schema.run import Event, Failure, Rank, Run, Started

from ..data import micro_batches
from ..device import device_name, peak_flops_per_s, synchronize
from ..group import fake_process_group
from ..internals.collectives import collective_call
from ..internals.compiler import graphs_compiled
from ..internals.dispatch import TorchDispatchMode, has_wrapper_subclass
from ..lifecycle import run_on_device
from ..memory import MemoryMeter, memory_meter
from ..parallel.meshes import Meshes
from ..training import Batch
from .collectives import described, summed
from .fakes import gathers_in_one_copy, outputs_written
from .segments import Mark, MarkedTraining, Place
from .shares import Shares
from .stopwatch import OPTIMIZER, Lap, Laps, Stopwatch


def time_slice(run: Run, rank: Rank) -> Iterator[Event]:
    """Time a slice of the run, and yield it as a Slice.

    The run's recipe is one of the `slices_of` a legal one, and its cluster is the whole job's.
    """
    return run_slice(run, rank, _measure)


def run_slice(
    run: Run, rank: Rank, measure: Callable[[Run, torch.device], Slice | Failure]
) -> Iterator[Event]:
    """Yield the events of a slice that a trainer measures, as the first rank without its peers."""

    def events(run: Run, device: torch.device) -> Iterator[Event]:
        rate = peak_flops_per_s(run, device)
        yield Started(device_name=device_name(device), peak_flops_per_s=rate)
        yield measure(run, device)

    return run_on_device(run, rank, partial(_without_peers, run.problem.cluster.devices), events)


@contextmanager
def _without_peers(world_size: int, device: torch.device) -> Iterator[None]:
    with fake_process_group(0, world_size), outputs_written(device), gathers_in_one_copy(device):
        yield


class _CollectiveLogger(TorchDispatchMode):
    """This dispatch mode notes each collective under the lap that it is called in."""

    supports_higher_order_operators = True

    def __init__(self, meshes: Meshes | None, calls: Laps[Collective]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._meshes = meshes
        self._calls = calls

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_wrapper_subclass(types):
            return NotImplemented  # a DTensor unwraps itself, and its collectives come back here
        result = func(*args, **(kwargs or {}))
        call = collective_call(func, args)
        if call is not None:
            collective = described(call, result, self._meshes)
            if collective is not None:
                self._calls.note(collective)
        return result


class SliceTimer:
    """This times the marked segments of a slice's steps, and sums them up."""

    def __init__(
        self, run: Run, device: torch.device, meter: MemoryMeter, meshes: Meshes | None
    ) -> None:
        self._run = run
        self._device = device
        self._meter = meter
        self._meshes = meshes
        self._stopwatch = Stopwatch(device)
        self._calls = Laps[Collective]()
        self._timed_steps: list[dict[Lap, float]] = []
        self._collectives: list[tuple[Lap, Collective]] = []

    def mark(self, mark: Mark) -> None:
        """Note that a segment begins."""
        self._calls.mark(mark)
        self._stopwatch.mark(mark)

    @contextmanager
    def step(self, number: int) -> Iterator[None]:
        """Time the step in the block. In warm-up, watch its memory and collectives instead."""
        warmup_steps = self._run.warmup_steps
        graphs_before = graphs_compiled()
        synchronize(self._device)
        with ExitStack() as watchers:
            if number == warmup_steps:
                watchers.enter_context(_CollectiveLogger(self._meshes, self._calls))
            if number <= warmup_steps:
                watchers.enter_context(self._meter.watching())
            yield
        times_s = self._stopwatch.stop()
        if number == warmup_steps:
            self._collectives = self._calls.notes
        if number > warmup_steps and graphs_compiled() == graphs_before:
            self._timed_steps.append(times_s)

    def result(
        self, trained: Mapping[Place, int], stepped_shares: tuple[float, float]
    ) -> Slice | Failure:
        """Return the typical cost of each part of the model in each micro-batch.

        `trained` has each part's parameters. `stepped_shares` are in the slice and at full depth.
        """
        run, timed_steps, collectives = self._run, self._timed_steps, self._collectives
        if not timed_steps:
            message = "Every step compiled code, so none was timed. Raise trainer.steps."
            return Failure(status="failed", message=message)
        # Lengths are skewed and drawn anew for each step, so the micro-batches' medians would add
        # up to too little.
        typical = statistics.median if run.problem.job.lengths is None else statistics.mean
        passes_run = 1 + max(number for number, _ in timed_steps[0])

        def mean_cost(laps: Sequence[Lap]) -> Cost:
            time_s = typical(statistics.mean(step[lap] for lap in laps) for step in timed_steps)
            weighted = [
                (collective, 1 / len(laps)) for lap, collective in collectives if lap in laps
            ]
            return Cost(time_s=time_s, collectives=summed(weighted))

        def mean_part(*places: Place) -> Part:
            passes = [
                mean_cost([(number, place) for place in places]) for number in range(passes_run)
            ]
            return Part(passes=tuple(passes), trained=trained[places[0]])

        kinds = layer_kinds(run.problem, run.recipe)
        built = slice_layers(run.problem, run.recipe)
        built_by_kind: dict[LayerKind, list[int]] = defaultdict(list)
        for number in built:
            built_by_kind[kinds[number]].append(number)
        return Slice(
            embedding=mean_part("embedding"),
            layers={kind: mean_part(*numbers) for kind, numbers in built_by_kind.items()},
            head=mean_part("head"),
            optimizer=mean_cost([OPTIMIZER]),
            trained=sum(trained.values()),
            stepped_share=stepped_shares[0],
            stepped_share_at_depth=stepped_shares[1],
            step_times_s=tuple(sum(step.values()) for step in timed_steps),
            allocated_bytes=self._meter.allocated_bytes,
        )


def _measure(run: Run, device: torch.device) -> Slice | Failure:
    def mark(mark: Mark) -> None:
        timer.mark(mark)

    if reason := without_backward(run.problem, run.recipe):
        return Failure(status="failed", message=f"A slice cannot time {reason}. Use trainer=full.")
    layers = slice_layers(run.problem, run.recipe)
    training = MarkedTraining(run, device, layers, mark, without_pipeline=True)
    meter = memory_meter(device, run.problem.cluster.memory_bytes)
    timer = SliceTimer(run, device, meter, training.meshes)
    with meter.watching():
        training.materialize()
    for number in range(1, run.steps + 1):
        batch = _few_micro_batches(run, training.batch(number))
        with timer.step(number):
            training.step(batch)

    shares = Shares(training)
    places: list[Place] = ["embedding", "head", *layers]
    in_the_slice = shares.stepped_share(layers, busiest=False)
    at_depth = shares.stepped_share(range(run.problem.model.layers), busiest=True)
    trained = {place: shares.elements(place) for place in places}
    return timer.result(trained, (in_the_slice, at_depth))


def _few_micro_batches(run: Run, batch: Batch) -> Batch:
    """Return the batch's first few micro-batches, or all of them if their lengths differ."""
    if not isinstance(batch, Tensor):
        return batch
    return micro_batches(batch, run.recipe.micro_batch)[:PROXY_MICRO_BATCHES]
