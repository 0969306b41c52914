"""A bandwidth test needs tensors so large that it times the memory and not a cache."""

from pathlib import Path

import torch

from autotune.schema.units import MIB

CPU_TENSOR_BYTES = 32 * MIB
LEAST_TENSOR_BYTES = 64 * MIB
# This is for a node's ranks together. Four such tensors outgrow any real L3, and a virtual machine
# may list one for each core.
MOST_HOST_TENSOR_BYTES = 768 * MIB
# An AMD GPU has up to this much cache behind its L2, and torch does not report it.
INFINITY_CACHE_BYTES = 256 * MIB
CPUS_FOLDER = Path("/sys/devices/system/cpu")


def device_tensor_bytes(device: torch.device) -> tuple[int, ...]:
    """Return the sizes for a test that reads two such tensors and writes a third."""
    if device.type == "cpu":
        return (CPU_TENSOR_BYTES,)
    gpu = torch.cuda.get_device_properties(device)
    cache_bytes = max(gpu.L2_cache_size, INFINITY_CACHE_BYTES if torch.version.hip else 0)
    smaller_bytes = min(max(LEAST_TENSOR_BYTES, 2 * cache_bytes), gpu.total_memory // 16)
    return smaller_bytes, 2 * smaller_bytes


def host_tensor_bytes(device: torch.device, ranks_on_node: int) -> int:
    """Return the size of each of the four tensors in a rank's test of AdamW on the host."""
    if device.type == "cpu":
        return LEAST_TENSOR_BYTES
    node_bytes = min(_host_cache_bytes(), MOST_HOST_TENSOR_BYTES)
    return max(LEAST_TENSOR_BYTES, node_bytes // ranks_on_node)


def _host_cache_bytes() -> int:
    """Add up the L3 caches. Each is listed under every core that shares it."""
    sizes_kib = {}
    for cache in CPUS_FOLDER.glob("cpu*/cache/index3/size"):
        cores = cache.with_name("shared_cpu_list").read_text()
        sizes_kib[cores] = int(cache.read_text().strip().removesuffix("K"))
    return 1024 * sum(sizes_kib.values())
