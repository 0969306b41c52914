"""Something outside a run, such as another process, may hold GPU memory that the run needs.

The driver says how much of a GPU is free, but inside a container not who holds the rest. So a
rank's own CUDA context and NCCL's buffers are allowed for by estimates that err on the large side.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch

from autotune.schema.run import Failure
from autotune.schema.units import GIB, MIB, format_bytes

# A context grows with the kernels that it has loaded, and with the GPU's size.
CONTEXT_BYTES = GIB
CONTEXT_SHARE = 0.02
# The context together with NCCL's buffers for every process group.
LEAST_RUNTIME_BYTES = 2 * GIB
RUNTIME_SHARE = 0.15
# A run that lacks less of its memory than this is tried: most recipes do not need it all.
TOLERATED_SHORTAGE = 0.1


@dataclass(frozen=True)
class Shortage:
    """A shortage is a run having less of its GPU than its memory limit says."""

    available_bytes: int
    expected_bytes: float
    total_bytes: int

    @property
    def is_large(self) -> bool:
        """Return whether so much is missing that the run is not worth starting."""
        return self.available_bytes < (1 - TOLERATED_SHORTAGE) * self.expected_bytes

    def failure(self, consequence: str) -> Failure:
        """Return the infrastructure failure that reports the shortage and what came of it."""
        held = format_bytes(self.total_bytes - self.available_bytes)
        total = format_bytes(self.total_bytes)
        safe_mib = int((1 - TOLERATED_SHORTAGE) * self.available_bytes / MIB)
        message = (
            f"{held} of the GPU's {total} is held outside this run, {consequence}. Stop the other "
            f"process, or set cluster.memory={safe_mib}MiB to tune for what is free."
        )
        return Failure(status="failed", message=message, of_machine=True)


def shortage_before_run(device: torch.device, limit_bytes: int) -> Shortage | None:
    """Return the GPU's shortage, or None.

    Call it before the communicator starts, when the rank itself holds only its context.
    """
    if device.type != "cuda":
        return None
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    own_bytes = CONTEXT_BYTES + CONTEXT_SHARE * total_bytes
    return _shortage(free_bytes, total_bytes, limit_bytes, own_bytes)


def shortage_during_run() -> Shortage | None:
    """Return the GPU's shortage, which may have come after the run began, or None.

    NCCL holds memory by then, so this is the coarser check.
    """
    if not torch.cuda.is_initialized():
        return None
    with suppress(RuntimeError):  # after a library's OOM, the device may not answer
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        limit_bytes = total_bytes * torch.cuda.get_per_process_memory_fraction()
        own_bytes = max(LEAST_RUNTIME_BYTES, RUNTIME_SHARE * total_bytes)
        return _shortage(free_bytes, total_bytes, limit_bytes, own_bytes)
    return None


def _shortage(
    free_bytes: int, total_bytes: int, limit_bytes: float, own_bytes: float
) -> Shortage | None:
    if torch.cuda.get_device_properties().is_integrated:
        return None  # it shares the host's memory, where cached files count as held
    available_bytes = free_bytes + torch.cuda.memory_reserved()
    expected_bytes = min(limit_bytes, total_bytes - own_bytes)
    if available_bytes >= expected_bytes:
        return None
    return Shortage(available_bytes, expected_bytes, total_bytes)
