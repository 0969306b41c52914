"""Two trainers that train nothing: they time the run's cluster."""

import math
import socket
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist

from autotune.schema.calibration import Calibration, FailedTiming, Timing
from autotune.schema.run import Event, Rank, Run, Started

from ..device import device_name, peak_flops_per_s
from ..group import from_every_rank, process_group
from ..lifecycle import run_on_device
from .kernels import Kernel, Maker, kernels
from .network import collectives, links
from .timing import mean_s

ROUNDS, QUICK_ROUNDS = 7, 3
CPU_SPELL_S, GPU_SPELL_S = 0.02, 0.1  # that each kernel is repeated for, in each round


def thoroughly(run: Run, rank: Rank) -> Iterator[Event]:
    return _calibrate(run, rank, quick=False)


def quickly(run: Run, rank: Rank) -> Iterator[Event]:
    """Fewer rounds and formats, and no disk."""
    return _calibrate(run, rank, quick=True)


def _calibrate(run: Run, rank: Rank, *, quick: bool) -> Iterator[Event]:
    join_group = partial(process_group, rank, run.problem.cluster.devices)
    return run_on_device(run, rank, join_group, partial(_measure, quick=quick))


def _measure(run: Run, device: torch.device, *, quick: bool) -> Iterator[Event]:
    cluster, rounds = run.problem.cluster, QUICK_ROUNDS if quick else ROUNDS
    yield Started(device_name=device_name(device), peak_flops_per_s=peak_flops_per_s(run, device))
    working, failed = _tried(kernels(cluster, device, quick=quick), device)
    yield Calibration(
        timings=_timings(working, device, rounds),
        collectives=tuple(collectives(cluster, device, rounds)),
        links=() if quick else tuple(links(cluster, device, rounds)),
        places=tuple(_text_of_every_rank(f"{socket.gethostname()}, {device}")),
        failed=tuple(failed),
    )


def _text_of_every_rank(text: str) -> list[str]:
    texts = [""] * dist.get_world_size()
    dist.all_gather_object(texts, text)
    return texts


def _tried(
    candidates: Iterable[Kernel], device: torch.device
) -> tuple[list[Kernel], list[FailedTiming]]:
    """Run each kernel once. The ranks time a kernel together, so all leave out one that fails on any."""
    working, failed = [], []
    for timing, make in candidates:
        errors = [error for error in _text_of_every_rank(_error_of(make, device)) if error]
        if errors:
            failed.append(FailedTiming(timing=timing, error=errors[0]))
        else:
            working.append((timing, make))
    return working, failed


def _error_of(make: Maker, device: torch.device) -> str:
    """Return the first line of the kernel's error, or nothing if it runs."""
    try:
        with make() as call:
            mean_s(call, 1, device)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return ""


def _timings(working: list[Kernel], device: torch.device, rounds: int) -> tuple[Timing, ...]:
    """Round by round, so that a slow spell of the machine falls on all kernels alike."""
    timings, makers = zip(*working, strict=True)
    by_round = [[_time_s(make, device) for make in makers] for _ in range(rounds)]
    by_rank = from_every_rank(
        [statistics.median(times_s) for times_s in zip(*by_round, strict=True)], device
    ).tolist()
    return tuple(
        replace(timing, times_s=tuple(times_s))
        for timing, times_s in zip(timings, by_rank, strict=True)
    )


def _time_s(make: Maker, device: torch.device) -> float:
    with make() as call:
        call()  # it may also start a library, or fault its memory in
        spell_s = CPU_SPELL_S if device.type == "cpu" else GPU_SPELL_S
        count = math.ceil(spell_s / mean_s(call, 1, device))
        dist.barrier()
        return mean_s(call, count, device)
