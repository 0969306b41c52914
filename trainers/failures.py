"""How a run that cannot go on is reported."""

import math
import traceback
from contextlib import suppress

import torch

from autotune.schema.run import Failure, Step
from autotune.schema.units import format_bytes

from .offload.host import HostIsFull

LEAST_ROOM = 0.75  # of the limit. A rank's own context and NCCL's buffers take less than the rest


def diverged(step: Step) -> Failure | None:
    if math.isfinite((step.loss or 0) + (step.grad_norm or 0)):
        return None
    message = f"At step {step.number} the loss is {step.loss:.4g} and the gradient norm {step.grad_norm:.4g}."
    return Failure(status="rejected", message=message)


def failure_of(error: Exception) -> Failure:
    # The CUDA libraries allocate outside torch's allocator, and say that they could not only in their messages.
    signs = ("CUDA error: out of memory", "HIP error: out of memory", "'out of memory'", "_STATUS_ALLOC_FAILED")
    cause: BaseException | None = error
    while cause is not None:  # a pipeline stage and the compiler each wrap what they catch
        if isinstance(cause, torch.OutOfMemoryError) or any(sign in str(cause) for sign in signs):
            if isinstance(cause, HostIsFull):
                return Failure(status="oom", message=str(cause), of_host=True)
            return _crowded_out() or Failure(status="oom", message=str(cause))
        cause = cause.__cause__ or cause.__context__
    return Failure(status="failed", message=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())


def _crowded_out() -> Failure | None:
    """An OOM on a GPU that something else fills says nothing of the recipe."""
    if not torch.cuda.is_initialized():
        return None
    with suppress(RuntimeError):  # after a library's OOM, the device may not answer
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        room_bytes = free_bytes + torch.cuda.memory_reserved()
        if room_bytes < LEAST_ROOM * total_bytes * torch.cuda.get_per_process_memory_fraction():
            message = f"{format_bytes(total_bytes - room_bytes)} of the GPU is held outside this run. Is it in use?"
            return Failure(status="failed", message=message, of_machine=True)
    return None
