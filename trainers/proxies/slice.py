"""`trainer=slice`: one rank's share of a few layers, with the embedding and the head, timed on one device."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from autotune.rules.proxies import PROXY_MICRO_BATCHES, layer_kinds, slice_layers
from autotune.schema.readings import Collective, Cost, LayerKind, Part, Slice
from autotune.schema.run import Event, Failure, Rank, Run, Started

from ..data import micro_batches
from ..device import device_name, peak_flops_per_s, synchronize
from ..group import fake_process_group
from ..internals import TorchDispatchMode, collective_call, graphs_compiled
from ..lifecycle import run_on_device
from ..memory import memory_meter
from ..parallel.meshes import Meshes
from ..training import Batch
from .collectives import described, summed
from .fakes import gathers_in_one_copy, outputs_written
from .segments import Mark, MarkedTraining, Place
from .shares import Shares
from .stopwatch import OPTIMIZER, Lap, Laps, Stopwatch


def time_slice(run: Run, rank: Rank) -> Iterator[Event]:
    """The run's recipe is one of `slices_of` a legal one. Its cluster is the whole job's."""
    return run_on_device(run, rank, partial(_without_peers, run.problem.cluster.devices), _events)


@contextmanager
def _without_peers(world_size: int, device: torch.device) -> Iterator[None]:
    with fake_process_group(0, world_size), outputs_written(device), gathers_in_one_copy(device):
        yield


def _events(run: Run, device: torch.device) -> Iterator[Event]:
    yield Started(device_name=device_name(device), peak_flops_per_s=peak_flops_per_s(run, device))
    yield _measure(run, device)


class _Listener(TorchDispatchMode):
    """Notes each collective."""

    supports_higher_order_operators = True

    def __init__(self, meshes: Meshes, calls: Laps[Collective]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._meshes, self._calls = meshes, calls

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor unwraps itself, and its collectives come back here
        result = func(*args, **(kwargs or {}))
        if (call := collective_call(func, args)) and (
            collective := described(call, result, self._meshes)
        ):
            self._calls.note(collective)
        return result


def _measure(run: Run, device: torch.device) -> Slice | Failure:
    def mark(mark: Mark) -> None:
        calls.mark(mark)
        stopwatch.mark(mark)

    stopwatch, calls = Stopwatch(device), Laps[Collective]()
    training = MarkedTraining(run, device, slice_layers(run.problem, run.recipe), mark, uncut=True)
    meter = memory_meter(device, run.problem.cluster.memory_bytes)
    with meter.watching():
        training.materialize()
    timed: list[dict[Lap, float]] = []
    collectives: list[tuple[Lap, Collective]] = []
    for number in range(1, run.steps + 1):
        batch, graphs = _few_micro_batches(run, training.batch(number)), graphs_compiled()
        synchronize(device)
        with ExitStack() as watchers:
            if number == run.warmup_steps:
                watchers.enter_context(_Listener(training.meshes, calls))
            if number <= run.warmup_steps:
                watchers.enter_context(meter.watching())
            training.step(batch)
        times_s, collectives = stopwatch.stop(), collectives or calls.notes
        if number > run.warmup_steps and graphs_compiled() == graphs:
            timed.append(times_s)
    if not timed:
        return Failure(
            status="failed",
            message="Every step compiled code, so none was timed. Raise trainer.steps.",
        )
    return _slice(run, Shares(training), timed, collectives, meter.allocated_bytes)


def _few_micro_batches(run: Run, batch: Batch) -> Batch:
    """All of them, if their lengths differ."""
    return (
        micro_batches(batch, run.recipe.micro_batch)[:PROXY_MICRO_BATCHES]
        if isinstance(batch, Tensor)
        else batch
    )


def _slice(
    run: Run,
    shares: Shares,
    timed: Sequence[Mapping[Lap, float]],
    collectives: Sequence[tuple[Lap, Collective]],
    allocated_bytes: int,
) -> Slice:
    def cost(laps: Sequence[Lap]) -> Cost:
        """Of the mean one."""
        time_s = typical(statistics.mean(step[lap] for lap in laps) for step in timed)
        return Cost(
            time_s=time_s,
            collectives=summed((each, 1 / len(laps)) for lap, each in collectives if lap in laps),
        )

    def part(*places: Place) -> Part:
        passes = tuple(cost([(number, place) for place in places]) for number in range(passes_run))
        return Part(passes=passes, trained=shares.elements(places[0]))

    # Lengths are skewed and dealt anew for each step, so the micro-batches' medians would add up to too little.
    typical = statistics.median if run.problem.job.lengths is None else statistics.mean
    passes_run = 1 + max(number for number, _ in timed[0])
    kinds, built = layer_kinds(run.problem, run.recipe), slice_layers(run.problem, run.recipe)
    numbers: dict[LayerKind, list[int]] = defaultdict(list)
    for number in built:
        numbers[kinds[number]].append(number)
    return Slice(
        embedding=part("embedding"),
        layers={kind: part(*its) for kind, its in numbers.items()},
        head=part("head"),
        optimizer=cost([OPTIMIZER]),
        trained=shares.elements("embedding")
        + shares.elements("head")
        + sum(map(shares.elements, built)),
        stepped_share=shares.stepped_share(built, busiest=False),
        stepped_share_at_depth=shares.stepped_share(range(len(kinds)), busiest=True),
        step_times_s=tuple(sum(step.values()) for step in timed),
        allocated_bytes=allocated_bytes,
    )
