"""Tell from the capacity in a crash's log which device of the catalogue it ran on."""

from dataclasses import replace

from autotune.inputs.logs.crash import Crash
from autotune.inputs.machine.catalogue import device_names, entry_of
from autotune.inputs.machine.gpus import MEMORY_TOLERANCE
from autotune.inputs.sizes import parse_bytes
from autotune.schema.errors import BadInput
from autotune.schema.pools import with_settings
from autotune.schema.request import Request
from autotune.schema.units import MIB, format_bytes

# Of several devices with the same memory, the first of these is assumed.
COMMON_DEVICES = (
    *("h100", "a100-80gb", "a100-40gb", "h200", "b200", "rtx4090", "a10g", "l40s", "a6000"),
    *("t4", "v100", "v100-16gb", "mi300x"),
)
# Torch's capacity lacks up to this share of a device's memory, which the driver keeps.
MOST_DRIVER_SHARE = 0.035


def as_the_log_shows(request: Request, crash: Crash, notes: list[str]) -> Request:
    """Return the request with the memory that the log has, and note what contradicts the log."""
    cluster = request.problem.cluster
    if crash.least_ranks > cluster.devices:
        notes.append(
            f"The log shows at least {crash.least_ranks} ranks, but this is estimated for "
            f"{cluster.devices}. Set cluster.devices to the run's."
        )
    if crash.memory is None:
        return request
    capacity_bytes = crash.memory.capacity_bytes
    parts = cluster.kinds
    if any(abs(capacity_bytes / part.memory_bytes - 1) < MEMORY_TOLERANCE for part in parts):
        return request
    contradiction = (
        f"The GPU in the log has {format_bytes(capacity_bytes)}, but {cluster.device} has "
        f"{format_bytes(cluster.memory_bytes)} here."
    )
    if cluster.pools or cluster.platform == "cpu":
        raise BadInput(f"{contradiction} Name the cluster that the run had, or leave it out.")
    notes.append(f"{contradiction} The log's figure is used. Check cluster=, and the log.")
    cluster = with_settings(cluster, memory_bytes=round(capacity_bytes))
    return replace(request, problem=replace(request.problem, cluster=cluster))


def assumed_cluster(crash: Crash) -> list[str]:
    """Return the settings of the device that the log points to."""
    if crash.memory is None:
        raise BadInput(
            "The log does not give the GPU's capacity, and this machine has no GPU. "
            "Name the one that the run had, such as cluster=h100 cluster.devices=8."
        )
    capacity_bytes = crash.memory.capacity_bytes
    platform = "rocm" if crash.is_rocm else "cuda"
    memory_by_device = {
        name: parse_bytes("cluster.memory", entry_of(name)["memory"])
        for name in dict.fromkeys([*COMMON_DEVICES, *device_names()])
        if entry_of(name).get("platform") == platform and "memory" in entry_of(name)
    }
    alike = [
        name
        for name, memory_bytes in memory_by_device.items()
        if 0 <= 1 - capacity_bytes / memory_bytes < MOST_DRIVER_SHARE
    ]
    if alike:
        named = (name for name in alike if _is_named_in(name, crash.text))
        return [f"cluster={next(named, alike[0])}"]
    nearest = min(memory_by_device, key=lambda name: abs(memory_by_device[name] - capacity_bytes))
    return [f"cluster={nearest}", f"cluster.memory={round(capacity_bytes / MIB)}MiB"]


def _is_named_in(device: str, text: str) -> bool:
    return any(name in text for name in entry_of(device).get("driver_names", ()))
