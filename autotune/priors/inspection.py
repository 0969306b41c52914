"""A calibration beside the catalogue, and the devices and links that lag behind their like."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from autotune.priors.calibration import expected_s, leaves_the_links
from autotune.priors.projection import collective_s
from autotune.priors.rates import achieved_rates
from autotune.schema.calibration import Calibration, CollectiveTiming, Timing, Work
from autotune.schema.cluster import Cluster
from autotune.schema.units import format_bytes

# The share of its peers' rate below which one is slow. A CPU's cores share their caches, and links their switches.
SLOW_GPU, SLOW_CPU, SLOW_LINK = 0.9, 0.75, 0.7
BELOW_THE_CATALOGUE = 0.7
WORK_NAMES: dict[Work, str] = {
    "gemm": "matmul",
    "attention": "attention",
    "memory": "memory",
    "launch": "a small model",
    "host_link": "host transfer",
    "host_step": "AdamW on the host",
    "disk": "disk",
}
OF_A_DEVICE: tuple[Work, ...] = ("gemm", "attention", "memory", "host_link")
Key = TypeVar("Key")


@dataclass(frozen=True, kw_only=True)
class Comparison:
    work: str
    case: str
    unit: str
    measured: float
    catalogue: float  # what the prior expected of this very work


def comparisons(cluster: Cluster, calibration: Calibration) -> list[Comparison]:
    return [
        *(_of_timing(cluster, each) for each in calibration.timings),
        *(_of_collective(cluster, each) for each in calibration.collectives),
    ]


def _of_timing(cluster: Cluster, timing: Timing) -> Comparison:
    work, case, unit, amount = (
        WORK_NAMES[timing.work],
        format_bytes(timing.amount),
        "GB/s",
        timing.amount / 1e9,
    )
    if timing.work in ("gemm", "attention"):
        work, case = f"{work}, {timing.precision}", " x ".join(map(str, timing.shape))
        unit, amount = (
            ("GFLOP/s", amount) if cluster.platform == "cpu" else ("TFLOP/s", amount / 1e3)
        )
    elif timing.work == "launch":
        case, unit, amount = "", "passes/s", 1
    catalogue_s = expected_s(cluster, timing)
    return Comparison(
        work=work,
        case=case,
        unit=unit,
        measured=amount / timing.time_s,
        catalogue=amount / catalogue_s,
    )


def _of_collective(cluster: Cluster, timing: CollectiveTiming) -> Comparison:
    collective = timing.collective
    where = (
        "between nodes"
        if collective.ranks * collective.stride > cluster.devices_on_a_node
        else "inside a node"
    )
    return Comparison(
        work=f"{collective.kind}, {collective.ranks} ranks {where}",
        case=format_bytes(collective.size_bytes)
        if collective.size_bytes >= 2**20
        else f"{collective.size_bytes >> 10} KiB",
        unit="GB/s",
        measured=collective.size_bytes / timing.time_s / 1e9,
        catalogue=collective.size_bytes / collective_s(achieved_rates(cluster), collective) / 1e9,
    )


def failed_work(calibration: Calibration) -> list[str]:
    """Return a line for each kind of work that could not be timed, with its first error."""
    lines: dict[str, str] = {}
    for failure in calibration.failed:
        timing = failure.timing
        name, precision = WORK_NAMES[timing.work], None
        if timing.work in ("gemm", "attention"):
            name, precision = f"{name} in {timing.precision}", timing.precision
        sizes = "at some sizes" if calibration.of(timing.work, precision) else "at every size"
        lines.setdefault(name, f"{name} failed {sizes}: {failure.error}")
    return list(lines.values())


def slow_parts(cluster: Cluster, calibration: Calibration) -> list[str]:
    return [
        *_slow_devices(cluster, calibration),
        *_slow_links(cluster, calibration),
        *(
            _below_the_catalogue(cluster, calibration)
            if cluster.bf16_tflops and cluster.platform != "cpu"
            else ()
        ),
    ]


def _slow_devices(cluster: Cluster, calibration: Calibration) -> Iterator[str]:
    for work in OF_A_DEVICE:
        by_rank = zip(*(each.times_s for each in calibration.of(work)), strict=True)
        rates = {
            rank: 1 / statistics.geometric_mean(times_s) for rank, times_s in enumerate(by_rank)
        }
        for rank, share in _laggards(rates, SLOW_CPU if cluster.platform == "cpu" else SLOW_GPU):
            yield f"rank {rank} ({calibration.places[rank]}) has {share:.0%} of its peers' rate in {WORK_NAMES[work]}"


def _slow_links(cluster: Cluster, calibration: Calibration) -> Iterator[str]:
    """Only links of one kind compare: those of twins, the others of a node, and those between nodes."""
    kinds: dict[tuple[bool, ...], dict[tuple[int, int], float]] = {}
    for link in calibration.links:
        source, target = link.ranks
        sizes = 2 if cluster.twin_gb_per_s else 1, cluster.devices_on_a_node, cluster.linked_devices
        kinds.setdefault(tuple(source // size == target // size for size in sizes), {})[
            link.ranks
        ] = link.bytes_per_s
    for rates in kinds.values():
        for ranks, share in _laggards(rates, SLOW_LINK):
            ends = " to ".join(f"rank {rank} ({calibration.places[rank]})" for rank in ranks)
            yield f"the link from {ends} has {share:.0%} of its peers' rate"


def _laggards(rates: Mapping[Key, float], least_share: float) -> Iterator[tuple[Key, float]]:
    usual = statistics.median_high(rates.values()) if rates else 0
    return ((key, rate / usual) for key, rate in rates.items() if rate < least_share * usual)


def _below_the_catalogue(cluster: Cluster, calibration: Calibration) -> Iterator[str]:
    """What slows all devices alike, such as a power cap, or NCCL on sockets. Small sizes show only the latency."""
    largest: dict[str, Comparison] = {}
    for timing in sorted(calibration.timings, key=lambda each: each.amount):
        if timing.work in OF_A_DEVICE:
            largest[WORK_NAMES[timing.work] + timing.precision] = _of_timing(cluster, timing)
    for each in sorted(calibration.collectives, key=lambda each: each.collective.size_bytes):
        if each.collective.kind == "all_reduce":
            largest[str(leaves_the_links(cluster, each.collective))] = _of_collective(cluster, each)
    for found in largest.values():
        if (share := found.measured / found.catalogue) < BELOW_THE_CATALOGUE:
            yield f"{found.work} has {share:.0%} of the rate that the catalogue gives {cluster.device}"
