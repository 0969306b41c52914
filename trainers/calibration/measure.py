"""Two trainers that train nothing: they time the run's cluster."""

import math
import socket
import statistics
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.distributed as dist

from autotune.schema.calibration import Calibration, Timing
from autotune.schema.cluster import Cluster
from autotune.schema.run import Event, Rank, Run, Started

from ..device import claim_device, device_name, peak_flops_per_s
from ..failures import failure_of
from ..group import from_every_rank, process_group
from .kernels import Maker, kernels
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
    cluster, rounds = run.problem.cluster, QUICK_ROUNDS if quick else ROUNDS
    device = claim_device(cluster.platform, rank.device_index)
    with process_group(rank, cluster.devices, device):
        try:
            yield Started(device_name=device_name(device), peak_flops_per_s=peak_flops_per_s(run, device))
            places = [""] * cluster.devices
            dist.all_gather_object(places, f"{socket.gethostname()}, {device}")
            yield Calibration(
                timings=_timings(cluster, device, rounds, quick),
                collectives=tuple(collectives(cluster, device, rounds)),
                links=() if quick else tuple(links(cluster, device, rounds)),
                places=tuple(places),
            )
        except Exception as error:
            yield failure_of(error)


def _timings(cluster: Cluster, device: torch.device, rounds: int, quick: bool) -> tuple[Timing, ...]:
    """Round by round, so that a slow spell of the machine falls on all kernels alike."""
    timings, makers = zip(*kernels(cluster, device, quick=quick), strict=True)
    by_round = [[_time_s(make, device) for make in makers] for _ in range(rounds)]
    by_rank = from_every_rank([statistics.median(times_s) for times_s in zip(*by_round, strict=True)], device).tolist()
    return tuple(replace(timing, times_s=tuple(times_s)) for timing, times_s in zip(timings, by_rank, strict=True))


def _time_s(make: Maker, device: torch.device) -> float:
    with make() as call:
        call()  # it may also start a library, or fault its memory in
        spell_s = CPU_SPELL_S if device.type == "cpu" else GPU_SPELL_S
        count = math.ceil(spell_s / mean_s(call, 1, device))
        dist.barrier()
        return mean_s(call, count, device)
