"""The device that a rank computes on. To torch, a ROCm GPU is a "cuda" device and RCCL is "nccl"."""

import time
from functools import cache

import torch

from autotune.schema.cluster import Platform
from autotune.schema.errors import AutotuneError
from autotune.schema.recipe import Precision

DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16}
MATMUL_PROBE_S = 0.5  # long enough to catch a moment when nothing else has the device


def gpu_platform() -> Platform | None:
    if not torch.cuda.is_available():
        return None
    return "rocm" if torch.version.hip else "cuda"


def claim_device(platform: Platform, index: int) -> torch.device:
    if platform == "cpu":
        torch.set_num_threads(1)  # a CPU device is one core
        return torch.device("cpu")
    if gpu_platform() != platform:
        raise AutotuneError(f"cluster.platform={platform}, but torch {torch.__version__} sees no such GPU here.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


@cache
def matmul_flops_per_s(device: torch.device, precision: Precision) -> float:
    """The best rate of a large matmul. It stands in for the peak where the cluster states none."""
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.rand(size, size, device=device, dtype=DTYPES[precision])
    product = torch.empty_like(matrix)
    best_s, until_s = float("inf"), time.perf_counter() + MATMUL_PROBE_S
    while time.perf_counter() < until_s:
        synchronize(device)
        start_s = time.perf_counter()
        torch.mm(matrix, matrix.T, out=product)
        synchronize(device)
        best_s = min(best_s, time.perf_counter() - start_s)
    return 2 * size**3 / best_s
