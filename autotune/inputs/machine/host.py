"""What this machine has, found without importing torch."""

import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from autotune.inputs.machine.drivers import UnusableGpu, ask_torch, driver_gpus, why_unusable
from autotune.inputs.machine.gpus import Gpu as Gpu
from autotune.schema.cgroups import cpu_quota_cores
from autotune.schema.cluster import Cluster
from autotune.schema.units import GIB, MIB, counted

GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL
CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

DRIVER_BYTES = GIB  # this process and Ray's
RANK_RUNTIME_BYTES = 512 * MIB  # Python and torch, before the first tensor
TENSOR_SHARE = 0.5  # the rest is for malloc's slack, kernels' scratch memory and other programs


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine's GPUs and memory. It is what cluster=local describes."""

    gpus: tuple[Gpu, ...]
    host_memory_bytes: int


def this_node() -> Node:
    return Node(gpus=gpus(), host_memory_bytes=host_memory_bytes())


@cache
def gpus() -> tuple[Gpu, ...]:
    """The GPUs as torch sees them, which honours CUDA_VISIBLE_DEVICES. See `probe_gpus` for what it raises."""
    has_a_driver = any(Path(driver).exists() for driver in GPU_DRIVER_FILES)
    return probe_gpus() if has_a_driver or driver_gpus() else ()  # importing torch takes seconds


def probe_gpus() -> tuple[Gpu, ...]:
    """Ask torch, in another process. Raises UnusableGpu if the driver shows a GPU that torch cannot use."""
    torch = ask_torch([sys.executable, "-P", "-m", "autotune.trainers.probe"])
    if not torch.uses_gpus and (shown := driver_gpus()):
        raise UnusableGpu(
            f"{why_unusable(shown, torch)}\nOr use cluster=cpu to do without the GPU."
        )
    return tuple(Gpu(**gpu) for gpu in torch.gpus)


def gpus_of_kind(cluster: Cluster) -> int:
    """How many GPUs this machine has, if they are all the cluster's device, and otherwise 0."""
    all_match = all(
        gpu.platform == cluster.platform and gpu.is_device(cluster.device) for gpu in gpus()
    )
    return len(gpus()) if all_match else 0


def gpus_in_words() -> str:
    kinds = ", ".join(dict.fromkeys(gpu.device for gpu in gpus()))
    return f"{counted(len(gpus()), 'GPU')} ({kinds})" if kinds else "no GPU"


def cpu_has_bf16() -> bool:
    with suppress(OSError):
        return bool(
            {"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split())
        )
    return False


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(
            r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE
        ):
            return found[1]
    return platform.processor()


def cpu_cores() -> int:
    """Physical cores that this process may use: two ranks on one core's hyperthreads would slow each other."""
    threads = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    if (quota := cpu_quota_cores()) is not None:
        allowed = min(allowed, int(quota))
    return max(1, allowed * (psutil.cpu_count(logical=False) or threads) // threads)


def host_memory_bytes() -> int:
    """The total and not what is free just now, so that the same command poses the same problem."""
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _rank_budget_bytes() -> int:
    return host_memory_bytes() - DRIVER_BYTES


def cpu_memory_per_rank_bytes(ranks: int) -> int:
    """The tensor bytes that each of so many ranks can hold without endangering the machine."""
    share_bytes = int((_rank_budget_bytes() / ranks - RANK_RUNTIME_BYTES) * TENSOR_SHARE)
    return max(1, share_bytes // (256 * MIB)) * 256 * MIB


def cpu_memory_to_offload_to_bytes(ranks: int, memory_bytes: int) -> int:
    """Half of what so many ranks of this size leave."""
    return max(
        MIB,
        int((_rank_budget_bytes() - ranks * (RANK_RUNTIME_BYTES + memory_bytes)) * TENSOR_SHARE)
        // MIB
        * MIB,
    )


def cpu_ranks_with_memory(memory_bytes: int) -> int:
    """How many ranks of this size the machine's memory can hold."""
    return int(_rank_budget_bytes() // (memory_bytes / TENSOR_SHARE + RANK_RUNTIME_BYTES))
