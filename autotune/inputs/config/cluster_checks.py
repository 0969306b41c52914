"""Whether a cluster's figures are physically possible, and which of them a prediction would have to assume.

These are checks of what a user wrote. A `Cluster` itself takes any positive figure, as a fit needs it to.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.formats import peak_key

SHARES = (
    "gemm_efficiency",
    "attention_efficiency",
    "link_efficiency",
    "sustained_share",
    "flash2_share",
)
# A calibration may fit a share above 1: a card boosts past its rated peak, and NVLink may be taken for PCIe.
MOST_FITTED = {
    "gemm_efficiency": 4,
    "attention_efficiency": 4,
    "flash2_share": 4,
    "link_efficiency": 40,
}
KEYS_THAT_WE_WRITE = (
    "platform",
    "formats",
    "blockwise_fp8",
    "topology",
    "sustained_share",
    "flash2_share",
)


class Range(NamedTuple):
    """Wide enough for any device, and narrow enough to catch a figure in another unit."""

    least_on_a_gpu: float
    most: float
    unit: str


RANGES = {
    **dict.fromkeys(["bf16_tflops", "fp8_tflops", "fp4_tflops"], Range(0.1, 100_000, "TFLOPS")),
    "fp32_tflops": Range(0.1, 10_000, "TFLOPS"),
    "memory_gb_per_s": Range(20, 100_000, "GB/s"),
    **dict.fromkeys(
        ["link_gb_per_s", "twin_gb_per_s", "host_link_gb_per_s"], Range(0, 20_000, "GB/s")
    ),
    "host_memory_gb_per_s": Range(0, 20_000, "GB/s"),
    "disk_gb_per_s": Range(0, 1_000, "GB/s"),
    "nic_gbps_per_node": Range(0, 200_000, "Gb/s"),
    **dict.fromkeys(
        ["gemm_latency_us", "link_latency_us", "launch_us"], Range(0, 1_000_000, "microseconds")
    ),
    "power_w": Range(5, 20_000, "watts"),
    "compute_units": Range(1, 2_000, "SMs or CUs"),
}


def check_ranges(
    cluster: Cluster, section: Mapping[str, Any], typed: Collection[str], *, is_stored: bool
) -> list[str]:
    """Refuse a figure that no hardware has. Returns notes on those that a calibration or a stored sweep may keep."""
    notes = []
    is_our_file = all(key in section for key in KEYS_THAT_WE_WRITE)
    for key in (*SHARES, *RANGES):
        complaint = _complaint(cluster, key)
        if complaint is None:
            continue
        value = getattr(cluster, key)
        may_be_fitted = is_our_file and value <= MOST_FITTED.get(key, 0)
        if f"cluster.{key}" in typed or not (is_stored or may_be_fitted):
            raise BadInput(complaint)
        notes.append(
            f"cluster.{key}={value:g} is outside its usual range, and is used as it was saved."
        )
    return notes


def _complaint(cluster: Cluster, key: str) -> str | None:
    value = getattr(cluster, key)
    if value is None:
        return None
    if key in SHARES:
        if value <= 1:
            return None
        way_out = (
            f"For {value:g}%, write {value / 100:g}."
            if 2 < value <= 100
            else "Raise the peak instead."
        )
        return f"cluster.{key}={value:g} must be at most 1: it is a share of a peak. {way_out}"
    least, most, unit = RANGES[key]
    if value > most:
        return f"cluster.{key}={value:g} must be at most {most:,g}, which no hardware reaches. Give it in {unit}."
    if cluster.platform != "cpu" and value < least:
        return (
            f"cluster.{key}={value:g} must be at least {least:g}, as on any GPU. Give it in {unit}."
        )
    return None


def check_described(cluster: Cluster, stated: Collection[str], *, needs_rates: bool) -> None:
    """Ask for what no prediction can do without. A rate that is stated as null is knowingly left to be assumed."""
    if cluster.platform == "cpu":
        return
    examples = {
        "formats": "the precisions that it runs natively, such as [fp32, fp16] or [fp32, bf16, fp16, fp8]"
    }
    if needs_rates:
        peak = peak_key(cluster.default_precision)
        examples[peak] = (
            f"its dense peak in {'fp32' if peak == 'fp32_tflops' else 'BF16, or else in FP16'}"
        )
        examples["memory_gb_per_s"] = "its memory's bandwidth"
    missing = [
        f"  cluster.{key}: {example}" for key, example in examples.items() if key not in stated
    ]
    if missing:
        raise BadInput(
            "\n".join(
                [
                    f"cluster.device={cluster.device} is not in the catalogue, so these must be set too:",
                    *missing,
                    "Take them from its data sheet. On a machine that has it, cluster=local finds them out.",
                ]
            )
        )


def assumed_rates_note(cluster: Cluster) -> str | None:
    """Name the rates that matter to this cluster and are not known."""
    if cluster.platform == "cpu":
        return None
    matter = [
        peak_key(name)
        for name in cluster.formats
        if name != "fp32" or cluster.default_precision == "fp32"
    ]
    matter.append("memory_gb_per_s")
    if cluster.devices_on_a_node > 1 and cluster.link_efficiency is None:
        matter.append("link_gb_per_s")
    if cluster.nodes > 1:
        matter.append("nic_gbps_per_node")
    unknown = [f"cluster.{key}" for key in dict.fromkeys(matter) if getattr(cluster, key) is None]
    if not unknown:
        return None
    return (
        f"Not known for {cluster.device}: {', '.join(unknown)}. Predictions assume a modest PCIe card's, until they "
        "are set or calibrated."
    )
