"""Tell from an error's text whether a device or a host ran out of memory, or infrastructure failed.

The built-in trainer, the Ray workers and the reader of a command's log all use these patterns.
"""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns))


# NCCL, Triton, cuBLAS and the driver allocate outside torch's allocator, and each has its own
# words for a failure.
DEVICE_OUT_OF_MEMORY = _any_of(
    r"(?<!ray\.exceptions\.)OutOfMemoryError",
    r"(?:CUDA|HIP|XPU|MPS backend)(?: driver| runtime)?(?: [Ee]rror)?:? out of memory",
    r"Triton Error \[(?:CUDA|HIP)\]:.{0,40}out of memory",
    r"Failed to CUDA (?:calloc|malloc)",  # RCCL says CUDA too.
    r"'out of memory'",
    r"Error out of memory at line",  # bitsandbytes
    r"_STATUS_ALLOC_FAILED|_DEVICE_ALLOCATION_FAILED|rocblas_status_memory_error",
    r"CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory",
)
HOST_OUT_OF_MEMORY = _any_of(
    r"DefaultCPUAllocator: (?:can't allocate|not enough) memory",
    r"\bMemoryError\b",
    r"oom[-_]kill",
    r"Failed to CUDA host alloc",
)
# Inductor prints these as it tries kernels, and carries on.
HARMLESS_ERROR = _any_of("out of resource", "Ignoring this choice")

# A launcher or a job scheduler prints these after the ranks' own errors, but they are the cause.
STOPPED_FROM_OUTSIDE = _any_of(
    r"(?i:node failure|due to (?:preemption|time limit|job requeue)|has been preempted)",
    r"Signal 9 \(SIGKILL\)",  # torchrun says this of a rank.
)
# A launcher also stops the other ranks when one raises an error, so these are the cause only
# where there is no other.
RANK_SIGNALLED = _any_of(
    r"Signal \d+ \(SIG(?:HUP|INT|TERM)\)",
    r"got signal: \d",
    r"task [\d,-]+: (?:Terminated|Killed)",
    r"\*\*\* (?:JOB|STEP) \S+ ON \S+ CANCELLED|srun: (?:Force Terminated|Job step aborted)",
)
COLLECTIVE_TIMED_OUT = _any_of(
    r"Watchdog caught collective operation timeout", r"(?i:NCCL watchdog|watchdog got stuck)"
)
STORAGE_OR_SERVICE_ERROR = _any_of(
    r"Stale (?:NFS )?file handle|No space left on device|Disk quota exceeded|Input/output error",
    r"Not enough disk space|database or disk is full",
    r"Transport endpoint is not connected",
    r"PytorchStreamWriter failed writing file|inline_container.*unexpected pos",
    r"Too Many Requests|\b(?:429 Client|50[0234] Server) Error",
    r"Server error '50[0234]|HTTP Error (?:429|50[0234])",
    r"Temporary failure in name resolution|(?:Read|Connect)Timeout|[Cc]ouldn't connect to",
)
INFRASTRUCTURE_ERROR = _any_of(
    COLLECTIVE_TIMED_OUT.pattern,
    STORAGE_OR_SERVICE_ERROR.pattern,
    # The network between ranks.
    r"Dist(?:Backend|Network|Store)Error|nccl(?:Remote|System)Error",
    r"Connection (?:closed by peer|reset by peer|refused|timed out)|Timed out waiting",
    r"Network is unreachable|No route to host|EADDRINUSE|(?i:address already in use)",
    # The devices and the host.
    r"uncorrectable (?:ECC|NVLink)|busy or unavailable|fallen off the bus",
    r"No (?:CUDA|HIP) GPUs are available",
    r"CUDA driver initialization failed|DefaultCPUAllocator",
    # Slurm.
    r"Unable to (?:allocate resources|contact slurm controller)|Socket timed out on send/recv",
)


def is_out_of_memory(text: str) -> bool:
    """Return whether an error says that the device's memory ran out."""
    return bool(DEVICE_OUT_OF_MEMORY.search(text)) and not HARMLESS_ERROR.search(text)


def is_infrastructure_fault(text: str) -> bool:
    """Return whether an error comes from the machines, the network, storage or a service."""
    return bool(INFRASTRUCTURE_ERROR.search(text))
