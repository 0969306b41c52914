"""The cluster's settings under which the prior's own formulas best give a calibration's times."""

import statistics
from collections.abc import Callable, Sequence

import numpy as np
from scipy.optimize import least_squares

from autotune.priors.columns import Recipes, as_float
from autotune.priors.kernels import FLASH_BACKWARD_COST, alignment, flash_forward_s, gemm_s
from autotune.priors.layouts import Layouts
from autotune.priors.links import FABRICS
from autotune.priors.network import collective_s
from autotune.priors.rates import (
    CPU_LAUNCH_US,
    HOST_LINK_EFFICIENCY,
    MEMORY_EFFICIENCY,
    Rates,
    achieved_rates,
    overheads,
)
from autotune.priors.time.hooks import OPERATORS_PER_UNIT
from autotune.priors.time.layer import LayerCosts
from autotune.schema.calibration import Calibration, CollectiveTiming, Timing, Work, small_job
from autotune.schema.cluster import Cluster
from autotune.schema.formats import bits_of, peak_key
from autotune.schema.readings import Collective
from autotune.workload.passes import FULL_TRAINING

RateSettings = dict[str, float]
"""Values of a cluster's settings, by their keys."""

OUTLIER = 0.1  # a timing that is further off than this share counts for less
MOST_FACTOR = 100  # by which a fit may move a setting


def calibrated(cluster: Cluster, calibration: Calibration) -> RateSettings:
    """Return the fitted settings. A vendor's peaks stay, since MFU is a share of them."""
    settings: RateSettings = {}
    for fit in (_transfers, _gemms, _other_formats, _attention, _launch, _links, _nics):
        settings |= fit(cluster.with_rates(settings), calibration)
    return {key: float(f"{value:.3g}") for key, value in settings.items()}


def expected_s(cluster: Cluster, timing: Timing) -> float:
    """Return the time that the prior expects of the work that was timed."""
    rates = achieved_rates(cluster)
    if timing.work == "gemm":
        return _expected_gemm_s(rates, timing)
    if timing.work == "attention":
        return _expected_attention_s(rates, timing)
    if timing.work == "launch":
        return _expected_small_job_s(cluster)
    bytes_per_s = {
        "memory": rates.memory_bytes_per_s,
        "host_link": rates.host_bytes_per_s,
        "host_step": rates.host_step_bytes_per_s / cluster.devices_on_a_node,
        "disk": rates.disk_bytes_per_s,
    }
    return timing.amount / bytes_per_s[timing.work]


def leaves_the_links(cluster: Cluster, collective: Collective) -> bool:
    """Return whether a collective needs the NICs."""
    return collective.ranks * collective.stride > cluster.linked_devices


def _expected_gemm_s(rates: Rates, timing: Timing) -> float:
    m, n, k = timing.shape
    flops_per_s = rates.peak_flops_per_s(timing.precision) * alignment(rates, n, k)
    element_bytes = bits_of(timing.precision) / 8
    return float(gemm_s(rates, m, n, k, flops_per_s=flops_per_s, element_bytes=element_bytes))


def _expected_attention_s(rates: Rates, timing: Timing) -> float:
    heads, length, head_dim = timing.shape
    forward_s = flash_forward_s(
        rates,
        queries=heads * length,
        keys=length / 2,
        span=length,
        qk_dim=head_dim,
        v_dim=head_dim,
        flops_per_s=rates.peak_flops_per_s(timing.precision) * rates.cluster.flash2_share,
        element_bytes=bits_of(timing.precision) / 8,
    )
    return float((1 + FLASH_BACKWARD_COST) * forward_s)


def _expected_small_job_s(cluster: Cluster) -> float:
    problem, recipe = small_job(cluster)
    layouts = Layouts(problem, Recipes.of([recipe]))
    costs = LayerCosts(layouts, achieved_rates(cluster), FULL_TRAINING)
    total = costs.of_head()
    for layer, count in problem.model.stack.layer_counts.items():
        total += (costs.of_layer(layer) + {"operators": OPERATORS_PER_UNIT}) * count
    issuing_s = total.pop("operators") * overheads(problem).launch_us * 1e-6
    return as_float(issuing_s + total.total)


def _transfers(cluster: Cluster, calibration: Calibration) -> RateSettings:
    on_cpu, ranks = cluster.platform == "cpu", cluster.devices_on_a_node
    # Each kind of work has a setting, which is a multiple of what one rank achieves.
    keys: dict[Work, tuple[str, float]] = {
        "memory": ("memory_gb_per_s", 1 if on_cpu else 1 / MEMORY_EFFICIENCY),
        "host_link": ("host_link_gb_per_s", 1 if on_cpu else 1 / HOST_LINK_EFFICIENCY),
        "host_step": ("host_memory_gb_per_s", ranks),
        "disk": ("disk_gb_per_s", ranks),
    }
    settings = {}
    for work, (key, multiple) in keys.items():
        bytes_per_s = [timing.amount / timing.time_s for timing in calibration.of(work)]
        if bytes_per_s:
            settings[key] = multiple * statistics.geometric_mean(bytes_per_s) / 1e9
    return settings


def _gemms(cluster: Cluster, calibration: Calibration) -> RateSettings:
    precision = cluster.default_precision
    timings = calibration.of("gemm", precision)
    if not timings:
        return {}
    peak = {}
    if not cluster.peak_flops_per_s(precision):
        peak[peak_key(precision)] = _best_tflops(timings)
    start = {"gemm_efficiency": 0.8, "gemm_latency_us": 3.0}
    return peak | _fit_timings(cluster.with_rates(peak), start, timings)


def _other_formats(cluster: Cluster, calibration: Calibration) -> RateSettings:
    settings: RateSettings = {}
    for precision in dict.fromkeys(timing.precision for timing in calibration.of("gemm")):
        if not cluster.with_rates(settings).peak_flops_per_s(precision):
            timings = calibration.of("gemm", precision)
            settings |= _fit_timings(cluster, {peak_key(precision): _best_tflops(timings)}, timings)
    return settings


def _attention(cluster: Cluster, calibration: Calibration) -> RateSettings:
    # It is torch's kernel that was timed. If the vendor has a faster one, its efficiency stays.
    key = "attention_efficiency" if cluster.flash2_share == 1 else "flash2_share"
    return _fit_timings(cluster, {key: 0.6}, calibration.of("attention"))


def _launch(cluster: Cluster, calibration: Calibration) -> RateSettings:
    # It is what the kernels leave unexplained of a small job. On a GPU it is the framework's.
    return _fit_timings(cluster, {"launch_us": CPU_LAUNCH_US}, calibration.of("launch"))


def _links(cluster: Cluster, calibration: Calibration) -> RateSettings:
    rates = achieved_rates(cluster)
    is_one_bridge = cluster.bridged and cluster.linked_devices == 2
    if cluster.link_busbw_gb_per_s or is_one_bridge:  # link_efficiency has no effect on these
        start = {"link_busbw_gb_per_s": (rates.pair_bytes_per_s or rates.link_bytes_per_s) / 1e9}
    elif cluster.platform == "cpu":
        start = {"link_gb_per_s": rates.link_bytes_per_s / 1e9}
    else:  # a GPU's link_gb_per_s is the vendor's, and having one says that it has NVLink
        start = {"link_efficiency": 0.75}
    start["link_latency_us"] = rates.link_latency_s * 1e6
    timings = [
        timing
        for timing in calibration.collectives
        if not leaves_the_links(cluster, timing.collective)
    ]
    return _fit_collectives(cluster, start, timings)


def _nics(cluster: Cluster, calibration: Calibration) -> RateSettings:
    # The catalogue's share is for networks that nobody has measured.
    is_discounted = cluster.nic_share < 1
    cluster = cluster.with_rates({"nic_share": 1.0})
    rates = achieved_rates(cluster)
    node_bytes_per_s = rates.nic_bytes_per_s * cluster.devices_per_node
    if cluster.nic_busbw_gb_per_s or cluster.fabric == "tcp":  # the NICs do not set these rates
        start = {"nic_busbw_gb_per_s": node_bytes_per_s / 1e9}
    else:
        efficiency = FABRICS[cluster.fabric].efficiency
        start = {"nic_gbps_per_node": node_bytes_per_s * 8e-9 / efficiency}
    if cluster.linked_devices == 1:  # there was no link to find the latency on
        start["link_latency_us"] = rates.link_latency_s * 1e6
    timings = [
        timing for timing in calibration.collectives if leaves_the_links(cluster, timing.collective)
    ]
    settings = _fit_collectives(cluster, start, timings)
    return settings | {"nic_share": 1.0} if settings and is_discounted else settings


def _fit_timings(cluster: Cluster, start: RateSettings, timings: Sequence[Timing]) -> RateSettings:
    def ratios(tried: Cluster) -> list[float]:
        return [expected_s(tried, timing) / timing.time_s for timing in timings]

    return _fit(cluster, start, ratios) if timings else {}


def _fit_collectives(
    cluster: Cluster, start: RateSettings, timings: Sequence[CollectiveTiming]
) -> RateSettings:
    def ratios(tried: Cluster) -> list[float]:
        rates = achieved_rates(tried)
        return [collective_s(rates, timing.collective) / timing.time_s for timing in timings]

    return _fit(cluster, start, ratios) if timings else {}


def _fit(
    cluster: Cluster, start: RateSettings, ratios: Callable[[Cluster], list[float]]
) -> RateSettings:
    """Return the settings that bring the ratios of expected to measured times nearest to 1."""

    def moved(log_factors: Sequence[float]) -> RateSettings:
        factors = np.exp(log_factors).tolist()
        return {key: start[key] * factor for key, factor in zip(start, factors, strict=True)}

    found = least_squares(
        lambda log_factors: np.log(ratios(cluster.with_rates(moved(log_factors)))),
        np.zeros(len(start)),
        bounds=(-np.log(MOST_FACTOR), np.log(MOST_FACTOR)),
        loss="soft_l1",
        f_scale=OUTLIER,
    )
    return moved(found.x)


def _best_tflops(timings: Sequence[Timing]) -> float:
    return max(timing.amount / min(timing.times_s) for timing in timings) / 1e12
