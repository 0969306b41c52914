"""Find GPUs that another process holds. An OOM on such a GPU says nothing of the recipe."""

import os
import re
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from autotune.schema.cluster import Cluster
from autotune.schema.units import GIB, MIB, format_bytes

QUERY = (
    "nvidia-smi",
    "--query-gpu=index,uuid,memory.used,memory.total",
    "--format=csv,noheader,nounits",
)
QUERY_ROW = re.compile(
    r"^(?P<index>\d+), *(?P<uuid>\S+), *(?P<used_mib>\d+), *(?P<total_mib>\d+)\s*$", re.MULTILINE
)
QUERY_TIMEOUT_S = 30

SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
TORCH_OOM = re.compile(
    rf"total capaci?ty of {SIZE} of which {SIZE} is free.*?this process has {SIZE} memory in use"
)
BYTES_BY_TORCH_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": MIB, "GiB": GIB}

HARMLESS_SHARE = 0.05
"""Others may hold this share of the memory limit, for a display or an idle process's context."""
HARMLESS_SHARE_AT_AN_OOM = 0.15
"""By the time of an OOM, the job's other ranks may each have a context on this GPU too."""


class _GpuUse(NamedTuple):
    number: str
    uuid: str
    used_bytes: int
    total_bytes: int


def held_before_the_trial(cluster: Cluster, environment: Mapping[str, str]) -> str:
    """Return a sentence on the first of this machine's GPUs that is too full for a trial, or ""."""
    if cluster.platform != "cuda":
        return ""
    for gpu in _visible_gpus(environment)[: cluster.devices_on_a_node]:
        if _is_too_full(cluster, gpu.used_bytes, gpu.total_bytes, HARMLESS_SHARE):
            return f"Another process holds {format_bytes(gpu.used_bytes)} of GPU {gpu.number}."
    return ""


def held_at_the_oom(cluster: Cluster, log: str) -> str:
    """Return a sentence if torch's OOM message shows that others held too much of the GPU, or "".

    Unlike nvidia-smi, the message also covers GPUs on other machines.
    """
    match = TORCH_OOM.search(log)
    if not match:
        return ""
    numbers, units = match.groups()[0::2], match.groups()[1::2]
    total_bytes, free_bytes, own_bytes = (
        float(number) * BYTES_BY_TORCH_UNIT[unit]
        for number, unit in zip(numbers, units, strict=True)
    )
    held_bytes = total_bytes - free_bytes - own_bytes
    if _is_too_full(cluster, held_bytes, total_bytes, HARMLESS_SHARE_AT_AN_OOM):
        return f"Another process held {format_bytes(held_bytes)} of the GPU."
    return ""


def _visible_gpus(environment: Mapping[str, str]) -> list[_GpuUse]:
    """Return the GPUs that a command with these extra variables sees, in the order that it does."""
    gpus = _query_gpus()
    visible = environment.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    if visible is None:
        return gpus
    names = [name.strip() for name in visible.split(",") if name.strip()]
    named = []
    for name in names:
        named += [gpu for gpu in gpus if gpu.number == name or gpu.uuid.startswith(name)]
    return named


def _query_gpus() -> list[_GpuUse]:
    try:
        query = subprocess.run(
            QUERY, capture_output=True, text=True, timeout=QUERY_TIMEOUT_S, check=True
        )
    except (OSError, subprocess.SubprocessError):
        # This may be a login node, whose launcher uses other machines.
        return []
    return [
        _GpuUse(row["index"], row["uuid"], int(row["used_mib"]) * MIB, int(row["total_mib"]) * MIB)
        for row in QUERY_ROW.finditer(query.stdout)
    ]


def _is_too_full(
    cluster: Cluster, held_bytes: float, total_bytes: float, harmless_share: float
) -> bool:
    """Return whether what others hold leaves too little of the memory that the recipes count on.

    A user who shares a GPU on purpose says so with a lower `cluster.memory`.
    """
    needed_bytes = min(cluster.memory_bytes, total_bytes)
    return held_bytes > GIB and total_bytes - held_bytes < (1 - harmless_share) * needed_bytes
