"""Tell from the capacity in a crash's log which device of the catalogue it ran on."""

from autotune.inputs.logs.crash import Crash
from autotune.inputs.machine.catalogue import device_names, entry_of
from autotune.inputs.machine.gpus import MEMORY_TOLERANCE
from autotune.inputs.sizes import parse_bytes
from autotune.schema.errors import BadInput
from autotune.schema.units import MIB, format_bytes

# Of several devices with the same memory, the first of these is assumed.
COMMON_DEVICES = (
    *("h100", "a100-80gb", "a100-40gb", "h200", "b200", "rtx4090", "a10g", "l40s", "a6000"),
    *("t4", "v100", "v100-16gb", "mi300x"),
)
# Torch's capacity lacks up to this share of a device's memory, which the driver keeps.
MOST_DRIVER_SHARE = 0.035


def is_capacity_of(memory_bytes: float, capacity_bytes: float) -> bool:
    """Return whether torch may report this capacity for a device with so much memory."""
    return abs(capacity_bytes / memory_bytes - 1) < MEMORY_TOLERANCE


def assumed_cluster(crash: Crash) -> tuple[list[str], str]:
    """Return the settings of the device that the log points to, and a note that says so."""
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
        words = [f"cluster={next(named, alike[0])}"]
    else:
        nearest = min(
            memory_by_device, key=lambda name: abs(memory_by_device[name] - capacity_bytes)
        )
        words = [f"cluster={nearest}", f"cluster.memory={round(capacity_bytes / MIB)}MiB"]
    note = (
        f"{' '.join(words)} is assumed, from the capacity of {format_bytes(capacity_bytes)} in "
        "the log. If the run had another GPU, name it with cluster=."
    )
    return words, note


def _is_named_in(device: str, text: str) -> bool:
    return any(name in text for name in entry_of(device).get("driver_names", ()))
