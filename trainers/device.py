"""The device that a rank computes on. To torch, a ROCm GPU is a "cuda" device and RCCL is "nccl"."""

import ctypes
import platform as host
import time
from functools import cache

import torch

from autotune.schema.cluster import Platform
from autotune.schema.errors import AutotuneError
from autotune.schema.formats import bits_of, computing_format
from autotune.schema.recipe import LOW_PRECISIONS, Precision, Recipe
from autotune.schema.run import Run
from autotune.schema.units import MIB

# Of activations, and of the weights that compute.
DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
DTYPES |= dict.fromkeys(LOW_PRECISIONS, torch.bfloat16)
MATMUL_PROBE_S = 0.5  # long enough to catch a moment when nothing else has the device


def trained_dtype(recipe: Recipe) -> torch.dtype:
    """That the model stores its trained weights in. They are the master weights, unless the host has those."""
    return (
        torch.float32
        if recipe.master_weights and not recipe.steps_on_host
        else DTYPES[recipe.precision]
    )


def gpu_platform() -> Platform | None:
    if not torch.cuda.is_available():
        return None
    return "rocm" if torch.version.hip else "cuda"


def claim_device(platform: Platform, index: int) -> torch.device:
    if platform == "cpu":
        torch.set_num_threads(1)  # a CPU device is one core
        _keep_freed_memory()
        return torch.device("cpu")
    if gpu_platform() != platform:
        raise AutotuneError(
            f"cluster.platform={platform}, but torch {torch.__version__} sees no such GPU here."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as a GPU's caching allocator does, starting from an empty cache.

    By default it unmaps them and faults them in again on every step, by a threshold that it learns over time. That
    makes step times noisy, and a process's first run, which is the baseline, slower than its later ones.
    """
    if host.libc_ver()[0] == "glibc":
        libc, m_trim_threshold, m_mmap_max = ctypes.CDLL(None), -1, -4
        libc.mallopt(m_mmap_max, 0)
        libc.mallopt(m_trim_threshold, -1)
        libc.malloc_trim(0)


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    if not torch.version.hip:
        return torch.cuda.get_device_name(device)
    # ROCm's name is often just "AMD Radeon Graphics", so inputs/machine/gpus.py reads the rest too.
    gpu = torch.cuda.get_device_properties(device)
    architecture = gpu.gcnArchName.partition(":")[0]
    return f"{gpu.name} ({architecture}, {gpu.multi_processor_count} CUs, {gpu.total_memory // MIB} MiB)"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_flops_per_s(run: Run, device: torch.device) -> float:
    """What MFU is a share of."""
    precision = run.problem.multiplies_in(run.recipe)
    wide = computing_format(precision)
    stated = run.problem.cluster.peak_flops_per_s(precision)
    return stated or matmul_flops_per_s(device, wide) * bits_of(wide) / bits_of(precision)


@cache
def matmul_flops_per_s(device: torch.device, precision: Precision) -> float:
    """The best rate of a large matmul. It stands in for the peak where the cluster states none."""
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.rand(size, size, device=device, dtype=DTYPES[precision])
    product = torch.mm(matrix, matrix.T)  # the first call also starts the library
    synchronize(device)
    best_s, until_s = float("inf"), time.perf_counter() + MATMUL_PROBE_S
    while time.perf_counter() < until_s:
        synchronize(device)
        start_s = time.perf_counter()
        torch.mm(matrix, matrix.T, out=product)
        synchronize(device)
        best_s = min(best_s, time.perf_counter() - start_s)
    return 2 * size**3 / best_s
