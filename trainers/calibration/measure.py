"""These two trainers train nothing: they time the run's cluster."""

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
from .kernels import Benchmark, BenchmarkSetup, benchmarks
from .network import collectives, links
from .timing import mean_s

ROUNDS = 7
QUICK_ROUNDS = 3
# For how long each benchmark is repeated in one round.
CPU_REPEAT_S = 0.02
GPU_REPEAT_S = 0.1


def thoroughly(run: Run, rank: Rank) -> Iterator[Event]:
    """Time every format, collective and link and the disk, and yield a Calibration."""
    return _calibrate(run, rank, quick=False)


def quickly(run: Run, rank: Rank) -> Iterator[Event]:
    """Yield a Calibration from fewer rounds and formats, without the links and the disk."""
    return _calibrate(run, rank, quick=True)


def _calibrate(run: Run, rank: Rank, *, quick: bool) -> Iterator[Event]:
    join_group = partial(process_group, rank, run.problem.cluster.devices)
    return run_on_device(run, rank, join_group, partial(_measure, quick=quick))


def _measure(run: Run, device: torch.device, *, quick: bool) -> Iterator[Event]:
    cluster = run.problem.cluster
    rounds = QUICK_ROUNDS if quick else ROUNDS
    yield Started(device_name=device_name(device), peak_flops_per_s=peak_flops_per_s(run, device))
    working, failed = _split_by_success(benchmarks(cluster, device, quick=quick), device)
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


def _split_by_success(
    candidates: Iterable[Benchmark], device: torch.device
) -> tuple[list[Benchmark], list[FailedTiming]]:
    """Run each benchmark once, and return those that work and those that fail.

    The ranks time a benchmark together, so all of them leave out one that fails on any.
    """
    working, failed = [], []
    for timing, setup in candidates:
        errors = [error for error in _text_of_every_rank(_error_of(setup, device)) if error]
        if errors:
            failed.append(FailedTiming(timing=timing, error=errors[0]))
        else:
            working.append((timing, setup))
    return working, failed


def _error_of(setup: BenchmarkSetup, device: torch.device) -> str:
    """Return the first line of the benchmark's error, or an empty string if it runs."""
    try:
        with setup() as call:
            mean_s(call, 1, device)
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return ""


def _timings(working: list[Benchmark], device: torch.device, rounds: int) -> tuple[Timing, ...]:
    """Return each benchmark's median time on every rank.

    They run round by round, so that a slow period of the machine affects all of them alike.
    """
    timings, setups = zip(*working, strict=True)
    by_round = [[_time_s(setup, device) for setup in setups] for _ in range(rounds)]
    medians_s = [statistics.median(times_s) for times_s in zip(*by_round, strict=True)]
    by_rank = from_every_rank(medians_s, device).tolist()
    return tuple(
        replace(timing, times_s=tuple(times_s))
        for timing, times_s in zip(timings, by_rank, strict=True)
    )


def _time_s(setup: BenchmarkSetup, device: torch.device) -> float:
    with setup() as call:
        call()  # it may also start a library, or fault its memory in
        repeat_s = CPU_REPEAT_S if device.type == "cpu" else GPU_REPEAT_S
        count = math.ceil(repeat_s / mean_s(call, 1, device))
        dist.barrier()
        return mean_s(call, count, device)
