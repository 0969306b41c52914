"""The time of a whole step: its work, laid out with a framework's fitted overheads."""

from collections.abc import Sequence

import numpy as np

from autotune.priors.columns import Column, Indices, Tally, take, when
from autotune.priors.time.work import StepWork
from autotune.schema.framework import Framework

# The share of traffic that is sent a layer ahead and still delays the compute beside it.
PREFETCH_EXPOSED_SHARE = 0.2
# Kernels differ in length, so the host holds some back even when it keeps up on average.
HOST_SHARPNESS = 3
TIME_CATEGORIES = (
    *("matmul", "attention", "memory_bound", "quantisation", "recompute", "launch"),
    *("tp", "cp", "ep", "pp", "bubble", "dp", "optimizer", "offload"),
    *("reference", "generation"),
)
COLLECTIVES = ("tp", "cp", "ep", "pp")
TRANSFERS = (*COLLECTIVES, "dp", "offload")
KERNELS = ("matmul", "attention", "recompute", "reference")


class UnitTimes:
    """What one micro-batch takes in each unit, on the device and on the host that drives it."""

    def __init__(self, costs: Sequence[Tally], asynchronous: Column, overheads: Framework) -> None:
        self._asynchronous = asynchronous
        self._device = [_device_seconds(cost, overheads) for cost in costs]
        self._device_s = [seconds.total for seconds in self._device]
        self._host_s = [cost["operators"] * overheads.launch_us * 1e-6 for cost in costs]

    def total_s(self, counts: Sequence[Column], rows: Indices | None = None) -> Column:
        """Return the time of one micro-batch through so many of each unit.

        The counts are for the recipes in these `rows`, or else for each recipe in turn.
        """

        def summed(times_s: Sequence[Column]) -> Column:
            if rows is not None:
                times_s = [take(time_s, rows) for time_s in times_s]
            return sum(count * time_s for count, time_s in zip(counts, times_s, strict=True))

        return _together_s(summed(self._device_s), summed(self._host_s), self._asynchronous)

    def on_device(self, counts: Sequence[Column]) -> Tally:
        """Return the device's part of that time, by category."""
        parts = (seconds * count for count, seconds in zip(counts, self._device, strict=True))
        return sum(parts, Tally())


def step_time(work: StepWork, overheads: Framework) -> Tally:
    """Return where the slowest stage's time goes. The categories add up to the step."""
    units = UnitTimes(work.unit_costs, work.asynchronous, overheads)
    slowest_s, counts = _slowest_stage(work, units)
    micro_batch = units.on_device(counts)
    micro_batch["launch"] = slowest_s - micro_batch.total
    issuing_sends_s = work.send_operators * overheads.launch_us * 1e-6
    micro_batch["pp"] = work.send_s * overheads.network_factor + issuing_sends_s
    if np.any(work.pool_link_s):  # compute cannot hide more of a slow link than its own length
        unhidden_s = work.pool_link_s * overheads.network_factor - slowest_s
        micro_batch["pp"] = np.maximum(micro_batch["pp"], unhidden_s)

    # While the pipeline fills and drains, the slowest stage waits for one micro-batch's way
    # through the others.
    other_stages_s = np.maximum(0, units.total_s(work.model_counts) - slowest_s)
    bubble_s = work.bubble_share * other_stages_s * (1 + micro_batch["pp"] / slowest_s)
    bubble_s = bubble_s + work.stalled_micro_batches * slowest_s

    all_passes_s = when(work.asynchronous, work.micro_batches * slowest_s)
    host_step_s = _exposed_s(work.host_step_s, work.host_step_window * slowest_s)
    once_a_step = Tally(
        bubble=bubble_s,
        memory_bound=work.copying_s * overheads.traffic_factor,
        dp=exposed_dp_s(work, overheads, work.dp_s, slowest_s),
        optimizer=work.optimizer_s * overheads.traffic_factor,
        offload=host_step_s + _exposed_s(work.streaming_s, all_passes_s),
        generation=_generation_s(work, overheads),
    )
    all_micro_batches: Tally = micro_batch * work.micro_batches
    return once_a_step + all_micro_batches


def stage_times_s(work: StepWork, overheads: Framework) -> list[Column]:
    """Return one micro-batch's time on each of the stages that the work was made for."""
    units = UnitTimes(work.unit_costs, work.asynchronous, overheads)
    return [units.total_s(counts) for counts in work.stage_counts]


def exposed_dp_s(
    work: StepWork, overheads: Framework, traffic_s: Column, micro_batch_s: Column
) -> Column:
    """Return how long a step waits for its data-parallel traffic, and for its slowest rank."""
    share = np.where(work.prefetches, PREFETCH_EXPOSED_SHARE, overheads.exposed_share)
    compute_s = work.dp_window * micro_batch_s
    straggling_s = work.straggling * work.micro_batches * micro_batch_s
    return _exposed_s(traffic_s * overheads.network_factor, compute_s, share) + straggling_s


def _together_s(device_s: Column, host_s: Column, asynchronous: Column) -> Column:
    # A GPU runs while the host issues operators, so the time is a soft maximum of the two.
    together_s = (device_s**HOST_SHARPNESS + host_s**HOST_SHARPNESS) ** (1 / HOST_SHARPNESS)
    return np.where(asynchronous, together_s, device_s + host_s)


def _generation_s(work: StepWork, overheads: Framework) -> Column:
    device_s = work.generation_s + work.generation_network_s * overheads.network_factor
    host_s = work.generation_operators * overheads.launch_us * 1e-6
    return _together_s(device_s, host_s, work.asynchronous)


def _slowest_stage(work: StepWork, units: UnitTimes) -> tuple[Column, list[Column]]:
    """Return the slowest stage's time for one micro-batch, and how many it holds of each unit."""
    slowest_counts, *others = work.stage_counts
    slowest_s = units.total_s(slowest_counts)
    for counts in others:
        stage_s = units.total_s(counts)
        is_slower = stage_s >= slowest_s
        slowest_s = np.maximum(stage_s, slowest_s)
        slowest_counts = [
            np.where(is_slower, count, earlier)
            for count, earlier in zip(counts, slowest_counts, strict=True)
        ]
    return slowest_s, slowest_counts


def _device_seconds(cost: Tally, overheads: Framework) -> Tally:
    """Return a cost's seconds, each times the framework's factor for its category."""
    factors = dict.fromkeys(COLLECTIVES, overheads.network_factor)
    factors |= dict.fromkeys(KERNELS, overheads.kernel_factor)
    return Tally(
        {
            category: seconds * factors.get(category, overheads.traffic_factor)
            for category, seconds in cost.items()
            if category != "operators"
        }
    )


def _exposed_s(
    traffic_s: Column, compute_s: Column, exposed_share: Column = PREFETCH_EXPOSED_SHARE
) -> Column:
    return traffic_s - (1 - exposed_share) * np.minimum(traffic_s, compute_s)
