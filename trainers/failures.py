"""This module turns whatever stops a run into a Failure."""

import math
import traceback

import torch

from autotune.schema.plugin_code import plugin_fault
from autotune.schema.run import Failure, Step
from autotune.schema.signs import is_out_of_memory

from .occupancy import Shortage, shortage_during_run
from .offload.host import HostIsFull


def diverged(step: Step) -> Failure | None:
    """Return a failure if the step's loss or gradient norm is not finite, and else None."""
    if math.isfinite((step.loss or 0) + (step.grad_norm or 0)):
        return None
    message = f"At step {step.number} the loss is {step.loss:.4g}"
    if step.grad_norm is not None:
        message += f" and the gradient norm {step.grad_norm:.4g}"
    return Failure(status="rejected", message=f"{message}.")


def failure_of(error: BaseException, shortage_at_start: Shortage | None = None) -> Failure:
    """Return the failure to report for the exception that is being handled.

    An OOM counts against the recipe only if the run had all the memory that its limit allows.
    """
    cause = out_of_memory_cause(error)
    if cause is None:
        return Failure(
            status="failed",
            message=plugin_fault(error) or f"{type(error).__name__}: {error}",
            traceback=traceback.format_exc(),
        )
    if isinstance(cause, HostIsFull):
        return Failure(status="oom", message=str(cause), of_host=True)
    shortage = shortage_during_run() or shortage_at_start
    if shortage is not None:
        return shortage.failure("and the rest was too little")
    return Failure(status="oom", message=str(cause))


def out_of_memory_cause(error: BaseException) -> BaseException | None:
    """Return the OOM that is the error or lies behind it, or None.

    A pipeline stage and the compiler wrap the errors that they catch.
    """
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, torch.OutOfMemoryError) or is_out_of_memory(str(cause)):
            return cause
        cause = cause.__cause__ or cause.__context__
    return None
