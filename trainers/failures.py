"""How a run that cannot go on is reported."""

import math
import traceback

import torch

from autotune.schema.run import Failure, Step

from .offload.host import HostIsFull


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
            return Failure(status="oom", message=str(cause), of_host=isinstance(cause, HostIsFull))
        cause = cause.__cause__ or cause.__context__
    return Failure(status="failed", message=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
