"""This module claims, names and rates the device that a rank computes on.

To torch, a ROCm GPU is a "cuda" device and RCCL is "nccl".
"""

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

# The compute dtype of each precision: that of the activations, and of the weights in a matmul.
DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
DTYPES |= dict.fromkeys(LOW_PRECISIONS, torch.bfloat16)
MATMUL_PROBE_S = 0.5  # long enough to catch a moment when nothing else has the device
# The numbers of glibc's `mallopt` parameters.
M_TRIM_THRESHOLD = -1
M_MMAP_MAX = -4


def trained_dtype(recipe: Recipe) -> torch.dtype:
    """Return the dtype in which the model stores its trained weights.

    They are the fp32 master weights, unless the recipe has none or the host holds them.
    """
    if recipe.master_weights and not recipe.steps_on_host:
        return torch.float32
    return DTYPES[recipe.precision]


def gpu_platform() -> Platform | None:
    """Return the platform of the GPUs that torch sees, or None if it sees none."""
    if not torch.cuda.is_available():
        return None
    return "rocm" if torch.version.hip else "cuda"


def claim_device(platform: Platform, index: int) -> torch.device:
    """Make a device this process's own, and return it.

    Raise AutotuneError if torch sees no GPU of the platform.
    """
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
    """Have glibc reuse large blocks as a GPU's allocator does, from an empty cache.

    By default it unmaps them and faults them in again on every step, by a threshold that it learns
    over time. That makes step times noisy, and a process's first run, which is the baseline, slower
    than its later ones.
    """
    if host.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)
        libc.malloc_trim(0)


def device_name(device: torch.device) -> str:
    """Return the name under which a run reports its device."""
    if device.type != "cuda":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    if not torch.version.hip:
        return torch.cuda.get_device_name(device)
    # ROCm's name is often just "AMD Radeon Graphics", so inputs/machine/gpus.py reads the rest too.
    gpu = torch.cuda.get_device_properties(device)
    architecture = gpu.gcnArchName.partition(":")[0]
    memory_mib = gpu.total_memory // MIB
    return f"{gpu.name} ({architecture}, {gpu.multi_processor_count} CUs, {memory_mib} MiB)"


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all the work that is queued on it."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_flops_per_s(run: Run, device: torch.device) -> float:
    """Return the rate that MFU is a share of: the cluster's, or else a measured one."""
    precision = run.problem.multiplies_in(run.recipe)
    computing = computing_format(precision)
    stated = run.problem.cluster.peak_flops_per_s(precision)
    return stated or matmul_flops_per_s(device, computing) * bits_of(computing) / bits_of(precision)


@cache
def matmul_flops_per_s(device: torch.device, precision: Precision) -> float:
    """Return the best rate that a large matmul reaches on the device."""
    size = 4096 if device.type == "cuda" else 768
    matrix = torch.rand(size, size, device=device, dtype=DTYPES[precision])
    product = torch.mm(matrix, matrix.T)  # the first call also starts the library
    synchronize(device)
    best_s = float("inf")
    until_s = time.perf_counter() + MATMUL_PROBE_S
    while time.perf_counter() < until_s:
        synchronize(device)
        start_s = time.perf_counter()
        torch.mm(matrix, matrix.T, out=product)
        synchronize(device)
        best_s = min(best_s, time.perf_counter() - start_s)
    return 2 * size**3 / best_s
