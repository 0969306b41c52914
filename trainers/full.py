"""`trainer=full` trains the whole job for a few steps, and measures them."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist

from autotune.frameworks.legality import check_recipe
from autotune.schema.rank_pools import cluster_of_rank
from autotune.schema.run import Event, Rank, Run, Started, Step

from .device import device_name, peak_flops_per_s, synchronize
from .failures import diverged
from .group import from_every_rank, process_group
from .internals.compiler import graphs_compiled
from .lifecycle import run_on_device
from .memory import memory_meter
from .training import Training


def train(run: Run, rank: Rank) -> Iterator[Event]:
    """Train one rank of a run, and yield its events.

    Every rank of the worker group must read this to its end.
    """
    check_recipe(run.problem, run.recipe, for_trials=True)
    join_group = partial(process_group, rank, run.problem.cluster.devices)
    yield from run_on_device(run, rank, join_group, _measure)


def _measure(run: Run, device: torch.device) -> Iterator[Event]:
    yield started(run, device)

    training = Training(run, device)
    own_cluster = cluster_of_rank(run.problem, run.recipe, dist.get_rank())
    meter = memory_meter(device, own_cluster.memory_bytes)
    with meter.watching():
        training.materialize()
    for number in range(1, run.steps + 1):
        warmup = number <= run.warmup_steps
        batch = training.batch(number)
        graphs_before = graphs_compiled()
        dist.barrier()
        synchronize(device)
        start_s = time.perf_counter()
        with meter.watching() if warmup else nullcontext():
            loss, grad_norm = training.step(batch)
        synchronize(device)
        time_s = time.perf_counter() - start_s - training.overflowed_s

        figures = [
            loss.item(),
            time_s,
            meter.peak_bytes,
            graphs_compiled() - graphs_before,
            training.host.memory.peak_bytes,
            training.host.disk.peak_bytes,
        ]
        by_rank = from_every_rank(figures, device)
        losses, times_s, peaks_bytes, new_graphs, host_bytes, disk_bytes = by_rank
        step = Step(
            number=number,
            loss=losses.mean().item(),
            grad_norm=None if grad_norm is None else grad_norm.item(),
            time_s=times_s.max().item(),
            warmup=warmup or bool(new_graphs.any()),  # a step that compiles is never timed
            peak_bytes=int(peaks_bytes.max()),
            host_bytes=int(host_bytes.max()),
            disk_bytes=int(disk_bytes.max()),
        )
        if failure := diverged(step):
            yield failure
            return
        yield step


def started(run: Run, device: torch.device) -> Started:
    """Return a run's first event, which has rank 0's peak rate on every rank.

    The others wait while it measures, so that ranks on shared cores do not lower the peak.
    """
    rate = peak_flops_per_s(run, device) if dist.get_rank() == 0 else 0.0
    rate = from_every_rank([rate], device).max().item()
    return Started(device_name=device_name(device), peak_flops_per_s=rate)
