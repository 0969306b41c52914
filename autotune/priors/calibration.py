"""The cluster's settings under which the prior's own formulas best give a calibration's times."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import least_squares

from autotune.priors.columns import Recipes
from autotune.priors.kernels import FLASH_BACKWARD_COST, alignment, flash_forward_s, gemm_s
from autotune.priors.layouts import Layouts
from autotune.priors.projection import collective_s
from autotune.priors.rates import (
    CPU_LAUNCH_US,
    HOST_LINK_EFFICIENCY,
    MEMORY_EFFICIENCY,
    NIC_EFFICIENCY,
    achieved_rates,
    overheads,
)
from autotune.priors.time.layer import Layer
from autotune.priors.time.step import OPERATORS_PER_UNIT
from autotune.schema.calibration import Calibration, CollectiveTiming, Timing, Work, small_job
from autotune.schema.cluster import Cluster
from autotune.schema.formats import bits_of, peak_key
from autotune.schema.readings import Collective

Settings = dict[str, float]

OUTLIER = 0.1  # a timing that is further off than this share counts for less
MOST_FACTOR = 100  # by which a fit moves a setting


def calibrated(cluster: Cluster, calibration: Calibration) -> Settings:
    """A vendor's peaks stay as they are, since MFU is a share of them."""
    settings: Settings = {}
    for fit in (_transfers, _gemms, _other_formats, _attention, _launch, _links, _nics):
        settings |= fit(cluster.with_rates(settings), calibration)
    return {key: float(f"{value:.3g}") for key, value in settings.items()}


def expected_s(cluster: Cluster, timing: Timing) -> float:
    rates = achieved_rates(cluster)
    flops_per_s = rates.peak_flops_per_s(timing.precision)
    if timing.work == "gemm":
        m, n, k = timing.shape
        flops_per_s *= alignment(rates, n, k)
        return float(
            gemm_s(
                rates, m, n, k, flops_per_s=flops_per_s, element_bytes=bits_of(timing.precision) / 8
            )
        )
    if timing.work == "attention":
        heads, length, size = timing.shape
        flops_per_s *= cluster.flash2_share
        forward_s = flash_forward_s(
            rates,
            queries=heads * length,
            keys=length / 2,
            span=length,
            qk_dim=size,
            v_dim=size,
            flops_per_s=flops_per_s,
            element_bytes=bits_of(timing.precision) / 8,
        )
        return float((1 + FLASH_BACKWARD_COST) * forward_s)
    if timing.work == "launch":
        problem, recipe = small_job(cluster)
        layer = Layer(Layouts(problem, Recipes.of([recipe])))
        cost = (
            layer.cost() + {"operators": OPERATORS_PER_UNIT}
        ) * problem.model.layers + layer.head_cost()
        return float(
            np.squeeze(cost.pop("operators") * overheads(problem).launch_us * 1e-6 + cost.total)
        )
    bytes_per_s = {
        "memory": rates.memory_bytes_per_s,
        "host_link": rates.host_bytes_per_s,
        "host_step": rates.host_step_bytes_per_s / cluster.devices_on_a_node,
        "disk": rates.disk_bytes_per_s,
    }
    return timing.amount / bytes_per_s[timing.work]


def leaves_the_links(cluster: Cluster, collective: Collective) -> bool:
    return collective.ranks * collective.stride > cluster.linked_devices


def _transfers(cluster: Cluster, calibration: Calibration) -> Settings:
    on_cpu, node = cluster.platform == "cpu", cluster.devices_on_a_node
    # Each setting, and its ratio to what one rank achieves.
    keys: dict[Work, tuple[str, float]] = {
        "memory": ("memory_gb_per_s", 1 if on_cpu else 1 / MEMORY_EFFICIENCY),
        "host_link": ("host_link_gb_per_s", 1 if on_cpu else 1 / HOST_LINK_EFFICIENCY),
        "host_step": ("host_memory_gb_per_s", node),
        "disk": ("disk_gb_per_s", node),
    }
    return {
        key: ratio * statistics.geometric_mean(each.amount / each.time_s for each in timings) / 1e9
        for work, (key, ratio) in keys.items()
        if (timings := calibration.of(work))
    }


def _gemms(cluster: Cluster, calibration: Calibration) -> Settings:
    timings = calibration.of("gemm", precision := cluster.default_precision)
    if not timings:
        return {}
    peak = (
        {} if cluster.peak_flops_per_s(precision) else {peak_key(precision): _best_tflops(timings)}
    )
    start = {"gemm_efficiency": 0.8, "gemm_latency_us": 3.0}
    return peak | _fit_timings(cluster.with_rates(peak), start, timings)


def _other_formats(cluster: Cluster, calibration: Calibration) -> Settings:
    settings: Settings = {}
    for precision in dict.fromkeys(each.precision for each in calibration.of("gemm")):
        if not cluster.with_rates(settings).peak_flops_per_s(precision):
            timings = calibration.of("gemm", precision)
            settings |= _fit_timings(cluster, {peak_key(precision): _best_tflops(timings)}, timings)
    return settings


def _attention(cluster: Cluster, calibration: Calibration) -> Settings:
    """It is torch's kernel that was timed. Where the vendor has a faster one, that one's efficiency stays."""
    key = "attention_efficiency" if cluster.flash2_share == 1 else "flash2_share"
    timings = calibration.of("attention")
    return _fit_timings(cluster, {key: 0.6}, timings) if timings else {}


def _launch(cluster: Cluster, calibration: Calibration) -> Settings:
    """What the kernels leave unexplained of a small job. On a GPU that cost is the framework's."""
    timings = calibration.of("launch")
    return _fit_timings(cluster, {"launch_us": CPU_LAUNCH_US}, timings) if timings else {}


def _links(cluster: Cluster, calibration: Calibration) -> Settings:
    timings = [
        each for each in calibration.collectives if not leaves_the_links(cluster, each.collective)
    ]
    rates = achieved_rates(cluster)
    # A GPU's link_gb_per_s is the vendor's, and having one says that it has NVLink.
    rate = (
        {"link_gb_per_s": rates.link_bytes_per_s / 1e9}
        if cluster.platform == "cpu"
        else {"link_efficiency": 0.75}
    )
    return _fit_collectives(
        cluster, rate | {"link_latency_us": rates.link_latency_s * 1e6}, timings
    )


def _nics(cluster: Cluster, calibration: Calibration) -> Settings:
    timings = [
        each for each in calibration.collectives if leaves_the_links(cluster, each.collective)
    ]
    gbps = (
        achieved_rates(cluster).nic_bytes_per_s * cluster.devices_per_node * 8e-9 / NIC_EFFICIENCY
    )
    start = {"nic_gbps_per_node": gbps}
    if cluster.linked_devices == 1:  # there was no link to find it on
        start["link_latency_us"] = achieved_rates(cluster).link_latency_s * 1e6
    return _fit_collectives(cluster, start, timings)


def _fit_timings(cluster: Cluster, start: Settings, timings: Sequence[Timing]) -> Settings:
    return _fit(
        cluster, start, lambda tried: [expected_s(tried, each) / each.time_s for each in timings]
    )


def _fit_collectives(
    cluster: Cluster, start: Settings, timings: Sequence[CollectiveTiming]
) -> Settings:
    def ratios(tried: Cluster) -> list[float]:
        return [
            collective_s(achieved_rates(tried), each.collective) / each.time_s for each in timings
        ]

    return _fit(cluster, start, ratios) if timings else {}


def _fit(cluster: Cluster, start: Settings, ratios: Callable[[Cluster], list[float]]) -> Settings:
    def moved(logs: Sequence[float]) -> Settings:
        return {
            key: value * float(np.exp(log))
            for (key, value), log in zip(start.items(), logs, strict=True)
        }

    found = least_squares(
        lambda logs: np.log(ratios(cluster.with_rates(moved(logs)))),
        np.zeros(len(start)),
        bounds=(-np.log(MOST_FACTOR), np.log(MOST_FACTOR)),
        loss="soft_l1",
        f_scale=OUTLIER,
    )
    return moved(found.x)


def _best_tflops(timings: Sequence[Timing]) -> float:
    return max(each.amount / min(each.times_s) for each in timings) / 1e12
