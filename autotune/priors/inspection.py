"""Compare a calibration with the catalogue, and find the devices and links that are slow."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

from autotune.priors.calibration import expected_s, leaves_the_links
from autotune.priors.network import collective_s
from autotune.priors.rates import achieved_rates
from autotune.schema.calibration import Calibration, CollectiveTiming, Timing, Work
from autotune.schema.cluster import Cluster
from autotune.schema.units import MIB, format_bytes

# A part is slow below this share of its peers' rate. A CPU's cores share their caches, and links
# their switches, so both vary more than GPUs.
SLOW_GPU = 0.9
SLOW_CPU = 0.75
SLOW_LINK = 0.7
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
DEVICE_WORK: tuple[Work, ...] = ("gemm", "attention", "memory", "host_link")
ARITHMETIC: tuple[Work, ...] = ("gemm", "attention")

Key = TypeVar("Key")


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """One measured rate, beside what the prior expected of that very work."""

    work: str
    case: str
    unit: str
    measured: float
    catalogue: float


def comparisons(cluster: Cluster, calibration: Calibration) -> list[Comparison]:
    """Return a comparison for all that was timed."""
    return [
        *(_compare_timing(cluster, timing) for timing in calibration.timings),
        *(_compare_collective(cluster, timing) for timing in calibration.collectives),
    ]


def failed_work(calibration: Calibration) -> list[str]:
    """Return a line for each kind of work that could not be timed, with its first error."""
    lines: dict[str, str] = {}
    for failure in calibration.failed:
        timing = failure.timing
        name, precision = WORK_NAMES[timing.work], None
        if timing.work in ARITHMETIC:
            name, precision = f"{name} in {timing.precision}", timing.precision
        sizes = "at some sizes" if calibration.of(timing.work, precision) else "at every size"
        lines.setdefault(name, f"{name} failed {sizes}: {failure.error}")
    return list(lines.values())


def slow_parts(cluster: Cluster, calibration: Calibration) -> list[str]:
    """Return a line for each device, link or kind of work that is slower than it should be."""
    lines = [*_slow_devices(cluster, calibration), *_slow_links(cluster, calibration)]
    if cluster.bf16_tflops and cluster.platform != "cpu":
        lines += _below_the_catalogue(cluster, calibration)
    return lines


def _compare_timing(cluster: Cluster, timing: Timing) -> Comparison:
    work = WORK_NAMES[timing.work]
    if timing.work in ARITHMETIC:
        work = f"{work}, {timing.precision}"
        case = " x ".join(map(str, timing.shape))
        unit, scale = ("GFLOP/s", 1e9) if cluster.platform == "cpu" else ("TFLOP/s", 1e12)
        amount = timing.amount / scale
    elif timing.work == "launch":
        case, unit, amount = "", "passes/s", 1
    else:
        case, unit, amount = format_bytes(timing.amount), "GB/s", timing.amount / 1e9
    return Comparison(
        work=work,
        case=case,
        unit=unit,
        measured=amount / timing.time_s,
        catalogue=amount / expected_s(cluster, timing),
    )


def _compare_collective(cluster: Cluster, timing: CollectiveTiming) -> Comparison:
    collective, size_bytes = timing.collective, timing.collective.size_bytes
    spans_nodes = collective.ranks * collective.stride > cluster.devices_on_a_node
    place = "between nodes" if spans_nodes else "inside a node"
    return Comparison(
        work=f"{collective.kind}, {collective.ranks} ranks {place}",
        case=format_bytes(size_bytes) if size_bytes >= MIB else f"{size_bytes // 1024} KiB",
        unit="GB/s",
        measured=size_bytes / timing.time_s / 1e9,
        catalogue=size_bytes / collective_s(achieved_rates(cluster), collective) / 1e9,
    )


def _slow_devices(cluster: Cluster, calibration: Calibration) -> Iterator[str]:
    least_share = SLOW_CPU if cluster.platform == "cpu" else SLOW_GPU
    for work in DEVICE_WORK:
        by_rank = zip(*(timing.times_s for timing in calibration.of(work)), strict=True)
        rates = {
            rank: 1 / statistics.geometric_mean(times_s) for rank, times_s in enumerate(by_rank)
        }
        for rank, share in _below_the_median(rates, least_share):
            yield (
                f"rank {rank} ({calibration.places[rank]}) has {share:.0%} of its peers' rate "
                f"in {WORK_NAMES[work]}"
            )


def _slow_links(cluster: Cluster, calibration: Calibration) -> Iterator[str]:
    # Only links of one kind compare: those within a package, within a node, and between nodes.
    package = 2 if cluster.pair_gb_per_s else 1
    domains = package, cluster.devices_on_a_node, cluster.linked_devices
    rates_by_kind: dict[tuple[bool, ...], dict[tuple[int, int], float]] = defaultdict(dict)
    for link in calibration.links:
        source, target = link.ranks
        kind = tuple(source // size == target // size for size in domains)
        rates_by_kind[kind][link.ranks] = link.bytes_per_s
    for rates in rates_by_kind.values():
        for ranks, share in _below_the_median(rates, SLOW_LINK):
            ends = " to ".join(f"rank {rank} ({calibration.places[rank]})" for rank in ranks)
            yield f"the link from {ends} has {share:.0%} of its peers' rate"


def _below_the_median(rates: Mapping[Key, float], least_share: float) -> list[tuple[Key, float]]:
    """Return the keys whose rate is below a share of the median, each with its own share."""
    if not rates:
        return []
    median = statistics.median_high(rates.values())
    return [(key, rate / median) for key, rate in rates.items() if rate < least_share * median]


def _below_the_catalogue(cluster: Cluster, calibration: Calibration) -> Iterator[str]:
    """Yield what slows all devices alike, such as a power cap, or NCCL on sockets."""
    # Small sizes show only the latency, so the largest of each kind counts.
    largest: dict[object, Comparison] = {}
    for timing in sorted(calibration.timings, key=lambda timing: timing.amount):
        if timing.work in DEVICE_WORK:
            largest[timing.work, timing.precision] = _compare_timing(cluster, timing)
    for timed in sorted(calibration.collectives, key=lambda timed: timed.collective.size_bytes):
        if timed.collective.kind == "all_reduce":
            needs_nics = leaves_the_links(cluster, timed.collective)
            largest["all_reduce", needs_nics] = _compare_collective(cluster, timed)
    for comparison in largest.values():
        share = comparison.measured / comparison.catalogue
        if share < BELOW_THE_CATALOGUE:
            yield (
                f"{comparison.work} has {share:.0%} of the rate that the catalogue gives "
                f"{cluster.device}"
            )
