"""Whether another process holds the GPUs that a command needs. An OOM then says nothing of the recipe."""

import os
import re
import subprocess
from collections.abc import Mapping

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
HARMLESS_SHARE = 0.05  # of the memory limit: a desktop's display, or an idle process's context

SIZE = r"([\d.]+) (bytes|KiB|MiB|GiB)"
TORCH_OOM = re.compile(
    rf"total capaci?ty of {SIZE} of which {SIZE} is free.*?this process has {SIZE} memory in use"
)
BYTES_BY_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": MIB, "GiB": GIB}
HARMLESS_SHARE_AT_AN_OOM = (
    0.15  # by then, the job's other ranks may each have a context on this GPU
)


def held_before_the_trial(cluster: Cluster, environment: Mapping[str, str]) -> str:
    """Return a sentence on this machine's first GPU that lacks the room which the recipes count on, or else ""."""
    if cluster.platform != "cuda":
        return ""
    try:
        listing = subprocess.run(
            QUERY, capture_output=True, text=True, timeout=QUERY_TIMEOUT_S, check=True
        ).stdout
    except (
        OSError,
        subprocess.SubprocessError,
    ):  # such as on a login node, whose launcher uses other machines
        return ""
    gpus = list(QUERY_ROW.finditer(listing))
    visible = environment.get("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES"))
    if visible is not None:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        gpus = [
            gpu
            for name in names
            for gpu in gpus
            if name == gpu["index"] or gpu["uuid"].startswith(name)
        ]
    for gpu in gpus[: cluster.devices_on_a_node]:
        held_bytes, total_bytes = int(gpu["used_mib"]) * MIB, int(gpu["total_mib"]) * MIB
        if _is_crowded(cluster, held_bytes, total_bytes, HARMLESS_SHARE):
            return f"Another process holds {format_bytes(held_bytes)} of GPU {gpu['index']}."
    return ""


def held_at_the_oom(cluster: Cluster, log: str) -> str:
    """Return the same from torch's own account of an OOM, which also covers GPUs on other machines."""
    found = TORCH_OOM.search(log)
    if not found:
        return ""
    total_bytes, free_bytes, own_bytes = (
        float(found[group]) * BYTES_BY_UNIT[found[group + 1]] for group in (1, 3, 5)
    )
    held_bytes = total_bytes - free_bytes - own_bytes
    if _is_crowded(cluster, held_bytes, total_bytes, HARMLESS_SHARE_AT_AN_OOM):
        return f"Another process held {format_bytes(held_bytes)} of the GPU."
    return ""


def _is_crowded(
    cluster: Cluster, held_bytes: float, total_bytes: float, harmless_share: float
) -> bool:
    """A user who shares a GPU on purpose says so with a lower cluster.memory."""
    needed_bytes = min(cluster.memory_bytes, total_bytes)
    return held_bytes > GIB and total_bytes - held_bytes < (1 - harmless_share) * needed_bytes
