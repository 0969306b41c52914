"""Find this machine's GPUs, cores and memory, without importing torch."""

import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from typing import get_args

import psutil

from autotune.inputs.machine.gpu_drivers import driver_gpus
from autotune.inputs.machine.gpus import Gpu
from autotune.inputs.machine.torch_builds import why_unusable
from autotune.inputs.machine.torch_probe import UnusableGpu, ask_torch
from autotune.schema.cgroups import cpu_quota_cores
from autotune.schema.cluster import AttentionPackage, Cluster
from autotune.schema.units import GIB, MIB, counted

GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL
CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
CPU_BF16_FLAGS = frozenset({"avx512_bf16", "amx_bf16", "bf16"})

SWEEP_RUNTIME_BYTES = GIB  # this process and Ray's
RANK_RUNTIME_BYTES = 512 * MIB  # Python and torch, before the first tensor
TENSOR_SHARE = 0.5  # the rest is for malloc's slack, kernels' scratch memory and other programs


@dataclass(frozen=True, kw_only=True)
class Node:
    """One machine's GPUs and memory. It is what cluster=local describes."""

    gpus: tuple[Gpu, ...]
    host_memory_bytes: int
    attention_packages: tuple[AttentionPackage, ...] | None = None
    """Those that its Python has, if that is known."""


def this_node() -> Node:
    """Return the machine that this process runs on."""
    return Node(
        gpus=gpus(),
        host_memory_bytes=host_memory_bytes(),
        attention_packages=attention_packages() if gpus() else None,
    )


def attention_packages() -> tuple[AttentionPackage, ...]:
    """Return the packages of attention kernels that this Python has. None of them is imported."""
    return tuple(name for name in get_args(AttentionPackage) if any(distributions(name=name)))


@cache
def gpus() -> tuple[Gpu, ...]:
    """Return the GPUs that torch sees, which honours CUDA_VISIBLE_DEVICES.

    Raises UnusableGpu if the driver shows a GPU that torch cannot use.
    """
    # Importing torch takes seconds, so it is asked only where there is a sign of a GPU.
    has_a_driver = any(Path(driver).exists() for driver in GPU_DRIVER_FILES)
    return probe_gpus() if has_a_driver or driver_gpus() else ()


def probe_gpus() -> tuple[Gpu, ...]:
    """Return what `gpus` does, but always by asking torch in another process."""
    torch = ask_torch([sys.executable, "-P", "-m", "autotune.trainers.probe"])
    if not torch.uses_gpus:
        unusable = driver_gpus()
        if unusable:
            raise UnusableGpu(
                f"{why_unusable(unusable, torch)}\nOr use cluster=cpu to do without the GPU."
            )
    return tuple(Gpu(**gpu) for gpu in torch.gpus)


def gpus_of_kind(cluster: Cluster) -> int:
    """Return the number of GPUs here if all of them are the cluster's device, and otherwise 0."""
    all_match = all(
        gpu.platform == cluster.platform and gpu.is_device(cluster.device) for gpu in gpus()
    )
    return len(gpus()) if all_match else 0


def gpus_in_words() -> str:
    """Return a phrase such as "8 GPUs (h100)" or "no GPU"."""
    if not gpus():
        return "no GPU"
    devices = ", ".join(dict.fromkeys(gpu.device for gpu in gpus()))
    return f"{counted(len(gpus()), 'GPU')} ({devices})"


def cpu_has_bf16() -> bool:
    """Return whether the CPU has BF16 instructions."""
    return not CPU_BF16_FLAGS.isdisjoint(_cpuinfo().split())


def cpu_name() -> str:
    """Return the CPU's model name."""
    match = re.search(r"^model name\s*: (.*)", _cpuinfo(), re.MULTILINE)
    return match[1] if match else platform.processor()


def cpu_cores() -> int:
    """Return the number of physical cores that this process may use.

    Hyperthreads do not count, since two ranks on one core would slow each other.
    """
    threads = os.cpu_count() or 1
    cores = psutil.cpu_count(logical=False) or threads
    allowed_threads = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    quota = cpu_quota_cores()
    if quota is not None:
        allowed_threads = min(allowed_threads, int(quota))
    return max(1, allowed_threads * cores // threads)


def host_memory_bytes() -> int:
    """Return the memory of this machine or container.

    It is the total and not what is free, so that the same command always poses the same problem.
    """
    limits_bytes = [psutil.virtual_memory().total]
    for path in CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):
            limits_bytes.append(int(Path(path).read_text()))
    return min(limits_bytes)


def cpu_memory_per_rank_bytes(ranks: int) -> int:
    """Return the tensor bytes that each of so many CPU ranks can safely hold here."""
    spare_bytes = _rank_budget_bytes() / ranks - RANK_RUNTIME_BYTES
    return _round_down(spare_bytes * TENSOR_SHARE, unit_bytes=256 * MIB)


def cpu_offload_capacity_bytes(ranks: int, memory_bytes: int) -> int:
    """Return the bytes that so many CPU ranks, with `memory_bytes` each, can offload here."""
    spare_bytes = _rank_budget_bytes() - ranks * (RANK_RUNTIME_BYTES + memory_bytes)
    return _round_down(spare_bytes * TENSOR_SHARE, unit_bytes=MIB)


def cpu_ranks_with_memory(memory_bytes: int) -> int:
    """Return how many CPU ranks, with `memory_bytes` of tensors each, fit in this machine."""
    return int(_rank_budget_bytes() // (memory_bytes / TENSOR_SHARE + RANK_RUNTIME_BYTES))


def _rank_budget_bytes() -> int:
    """Return the memory that all the ranks here may take together."""
    return host_memory_bytes() - SWEEP_RUNTIME_BYTES


def _round_down(size_bytes: float, unit_bytes: int) -> int:
    """Return the size in whole units, and at least one."""
    return max(1, int(size_bytes) // unit_bytes) * unit_bytes


def _cpuinfo() -> str:
    try:
        return Path("/proc/cpuinfo").read_text()
    except OSError:
        return ""
