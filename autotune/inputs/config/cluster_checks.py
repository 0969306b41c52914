"""Check that a cluster's figures are physically possible, and that none that matters is missing.

These are checks of what a user wrote. A `Cluster` itself takes any positive figure, because
calibration needs it to.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.formats import peak_key

# Each of these is a share of a peak rate.
SHARE_KEYS = (
    "gemm_efficiency",
    "attention_efficiency",
    "link_efficiency",
    "sustained_share",
    "sustained_low_precision_share",
    "grouped_share",
    "pcie_share",
    "nic_share",
    "flash2_share",
)
# Calibration may fit a share above 1: a card boosts past its rated peak, and NVLink may be taken
# for PCIe.
MAX_CALIBRATED_SHARES = {
    "gemm_efficiency": 4,
    "attention_efficiency": 4,
    "flash2_share": 4,
    "link_efficiency": 40,
}
# A file that states all of these is taken to have been written by autotune.
KEYS_OF_A_GENERATED_FILE = (
    "platform",
    "formats",
    "blockwise_fp8",
    "topology",
    "sustained_share",
    "flash2_share",
)


class PlausibleRange(NamedTuple):
    """Bounds that any device lies within, and that a figure in the wrong unit lies outside."""

    min_on_a_gpu: float
    maximum: float
    unit: str


PLAUSIBLE_RANGES = {
    "bf16_tflops": PlausibleRange(0.1, 100_000, "TFLOPS"),
    "fp8_tflops": PlausibleRange(0.1, 100_000, "TFLOPS"),
    "fp4_tflops": PlausibleRange(0.1, 100_000, "TFLOPS"),
    "fp32_tflops": PlausibleRange(0.1, 10_000, "TFLOPS"),
    "tf32_tflops": PlausibleRange(0.1, 100_000, "TFLOPS"),
    "memory_gb_per_s": PlausibleRange(20, 100_000, "GB/s"),
    "link_gb_per_s": PlausibleRange(0, 20_000, "GB/s"),
    "twin_gb_per_s": PlausibleRange(0, 20_000, "GB/s"),
    "bridge_gb_per_s": PlausibleRange(0, 20_000, "GB/s"),
    "link_busbw_gb_per_s": PlausibleRange(0, 20_000, "GB/s"),
    "nic_busbw_gb_per_s": PlausibleRange(0, 20_000, "GB/s"),
    "pool_link_gbps_per_node": PlausibleRange(0, 200_000, "Gb/s"),
    "host_link_gb_per_s": PlausibleRange(0, 20_000, "GB/s"),
    "host_memory_gb_per_s": PlausibleRange(0, 20_000, "GB/s"),
    "disk_gb_per_s": PlausibleRange(0, 1_000, "GB/s"),
    "nic_gbps_per_node": PlausibleRange(0, 200_000, "Gb/s"),
    "gemm_latency_us": PlausibleRange(0, 1_000_000, "microseconds"),
    "link_latency_us": PlausibleRange(0, 1_000_000, "microseconds"),
    "launch_us": PlausibleRange(0, 1_000_000, "microseconds"),
    "power_w": PlausibleRange(5, 20_000, "watts"),
    "compute_units": PlausibleRange(1, 2_000, "SMs or CUs"),
}


def is_generated(section: Mapping[str, Any]) -> bool:
    """Return whether autotune wrote this section, in a sweep's folder or by calibration."""
    return all(key in section for key in KEYS_OF_A_GENERATED_FILE)


def check_ranges(
    cluster: Cluster, section: Mapping[str, Any], typed_keys: Collection[str], *, is_stored: bool
) -> list[str]:
    """Raise BadInput for a figure that no hardware has, or else return notes for the user.

    A stored sweep must still open, and calibration may overshoot, so their figures get only a note.
    A figure that was typed on the command line is always refused.
    """
    notes = []
    for key in (*SHARE_KEYS, *PLAUSIBLE_RANGES):
        value = getattr(cluster, key)
        if value is None:
            continue
        if key in SHARE_KEYS:
            message = _share_error(key, value)
        else:
            message = _range_error(key, value, is_gpu=cluster.platform != "cpu")
        if message is None:
            continue
        may_be_calibrated = is_generated(section) and value <= MAX_CALIBRATED_SHARES.get(key, 0)
        if f"cluster.{key}" in typed_keys or not (is_stored or may_be_calibrated):
            raise BadInput(message)
        notes.append(
            f"cluster.{key}={value:g} is outside its plausible range, and is used as it was saved."
        )
    return notes


def check_pool_link(cluster: Cluster) -> None:
    """Raise BadInput if the link between a mixed cluster's pools is faster than any network."""
    gbps, _ = cluster.pool_link
    if message := _range_error("pool_link_gbps_per_node", gbps, is_gpu=False):
        raise BadInput(message)


def _share_error(key: str, share: float) -> str | None:
    if share <= 1:
        return None
    if 2 < share <= 100:
        suggestion = f"For {share:g}%, write {share / 100:g}."
    else:
        suggestion = "Raise the peak instead."
    return f"cluster.{key}={share:g} must be at most 1: it is a share of a peak. {suggestion}"


def _range_error(key: str, value: float, *, is_gpu: bool) -> str | None:
    minimum, maximum, unit = PLAUSIBLE_RANGES[key]
    if value > maximum:
        rule = f"at most {maximum:,g}, which no hardware reaches"
    elif is_gpu and value < minimum:
        rule = f"at least {minimum:g}, as on any GPU"
    else:
        return None
    return f"cluster.{key}={value:g} must be {rule}. Give it in {unit}."


def check_required_keys(cluster: Cluster, stated: Collection[str], *, needs_rates: bool) -> None:
    """Raise BadInput if a GPU lacks a figure that no prediction can do without.

    A rate that is stated as null passes, since the user has chosen to have it assumed.
    """
    if cluster.platform == "cpu":
        return
    meanings = {
        "formats": "the precisions that it runs natively, "
        "such as [fp32, fp16] or [fp32, bf16, fp16, fp8]"
    }
    if needs_rates:
        peak = peak_key(cluster.default_precision)
        precision = "fp32" if peak == "fp32_tflops" else "BF16, or else in FP16"
        meanings[peak] = f"its dense peak in {precision}"
        meanings["memory_gb_per_s"] = "its memory's bandwidth"
    missing = [key for key in meanings if key not in stated]
    if not missing:
        return
    lines = [
        f"cluster.device={cluster.device} is not in the catalogue, so these must be set too:",
        *(f"  cluster.{key}: {meanings[key]}" for key in missing),
        "Take them from its data sheet. On a machine that has it, cluster=local finds them out.",
    ]
    raise BadInput("\n".join(lines))


def assumed_rates_note(cluster: Cluster) -> str | None:
    """Return a note that names the rates which matter to this cluster and are not known, if any."""
    if cluster.platform == "cpu":
        return None
    relevant = [
        peak_key(name)
        for name in cluster.formats
        if name != "fp32" or cluster.default_precision == "fp32"
    ]
    relevant.append("memory_gb_per_s")
    if cluster.devices_on_a_node > 1 and not (
        cluster.link_efficiency or cluster.link_busbw_gb_per_s
    ):
        relevant.append("link_gb_per_s")
    if cluster.nodes > 1 and not cluster.nic_busbw_gb_per_s:
        relevant.append("nic_gbps_per_node")
    unknown = [f"cluster.{key}" for key in dict.fromkeys(relevant) if getattr(cluster, key) is None]
    if not unknown:
        return None
    return (
        f"Not known for {cluster.device}: {', '.join(unknown)}. "
        "Predictions assume a modest PCIe card's, until they are set or calibrated."
    )
