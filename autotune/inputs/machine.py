"""What this machine has, found without importing torch."""

import json
import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

from autotune.schema.cluster import Platform
from autotune.schema.errors import AutotuneError
from autotune.schema.units import GIB, MIB, counted

GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL
CGROUP_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
CATALOGUE_NAMES = {
    r"V100-SXM2-32GB": "v100",
    r"A100-SXM4-40GB": "a100-40gb",
    r"A100-SXM4-80GB": "a100-80gb",
    r"H100 (80GB HBM3|SXM)": "h100",
    r"H100 PCIe": "h100-pcie",
    r"\bH200\b(?! NVL)": "h200",
    **{rf"\b{name}\b": name.lower() for name in ("B200", "B300", "GB200", "GB300", "L40S")},
    **{rf"RTX {number}$": f"rtx{number}" for number in (3090, 4090, 4060)},
    **{name: name.lower() for name in ("MI250X", "MI300X", "MI325X", "MI355X")},
}
LEAST_CAPABILITIES = {"fp16": (7, 0), "fp8": (8, 9), "mxfp8": (10, 0), "mxfp4": (10, 0), "nvfp4": (10, 0)}

DRIVER_BYTES = GIB  # this process and Ray's
RANK_RUNTIME_BYTES = 512 * MIB  # Python and torch, before the first tensor
TENSOR_SHARE = 0.5  # the rest is for malloc's slack, kernels' scratch memory and other programs


@dataclass(frozen=True)
class Gpu:
    name: str
    platform: Platform
    memory_bytes: int
    bf16: bool
    capability: Sequence[int] | None = None  # CUDA's, as major and minor

    @property
    def formats(self) -> list[str]:
        """Those that it is sure to run natively."""
        capability = tuple(self.capability or ())
        return [
            "fp32",
            *["bf16"] * self.bf16,
            *(name for name, least in LEAST_CAPABILITIES.items() if capability >= least),
        ]

    @property
    def is_hopper(self) -> bool:
        return bool(self.capability and self.capability[0] == 9)

    @property
    def device(self) -> str:
        return device_called(self.name)


def device_called(name: str) -> str:
    """A GPU's name in the catalogue, or else its own in the same style."""
    known = (device for pattern, device in CATALOGUE_NAMES.items() if re.search(pattern, name))
    return next(known, "-".join(re.findall(r"[a-z0-9]+", name.lower())))


@cache
def gpus() -> tuple[Gpu, ...]:
    """The GPUs as torch sees them, which honours CUDA_VISIBLE_DEVICES and leaves out those of a CPU-only build."""
    if not any(Path(driver).exists() for driver in GPU_DRIVER_FILES):
        return ()
    return probe_gpus()


def gpus_in_words() -> str:
    kinds = ", ".join(dict.fromkeys(gpu.device for gpu in gpus()))
    return f"{counted(len(gpus()), 'GPU')} ({kinds})" if kinds else "no GPU"


def probe_gpus() -> tuple[Gpu, ...]:
    command = [sys.executable, "-P", "-m", "autotune.trainers.probe"]
    try:
        report = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    except subprocess.SubprocessError as error:
        reason = "".join(str(getattr(error, "stderr", None) or error).strip().splitlines()[-1:])
        raise AutotuneError(
            f"Torch could not list this machine's GPUs: {reason}\nUse cluster=cpu to do without."
        ) from error
    return tuple(Gpu(**gpu) for gpu in json.loads(report.splitlines()[-1]))


def cpu_has_bf16() -> bool:
    with suppress(OSError):
        return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(Path("/proc/cpuinfo").read_text().split()))
    return False


def cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor()


def cpu_cores() -> int:
    """Physical cores that this process may use: two ranks on one core's hyperthreads would slow each other."""
    threads = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads
    with suppress(OSError, ValueError):
        quota_us, period_us = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        allowed = min(allowed, int(quota_us) // int(period_us))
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
        MIB, int((_rank_budget_bytes() - ranks * (RANK_RUNTIME_BYTES + memory_bytes)) * TENSOR_SHARE) // MIB * MIB
    )


def cpu_ranks_with_memory(memory_bytes: int) -> int:
    """How many ranks of this size the machine's memory can hold."""
    return int(_rank_budget_bytes() // (memory_bytes / TENSOR_SHARE + RANK_RUNTIME_BYTES))
