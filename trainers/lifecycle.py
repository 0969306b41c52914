"""Every run on a device starts and ends here. A worker lives on, so a run must leave it clean."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch

from autotune.schema.plugin_code import plugin_fault
from autotune.schema.rank_pools import cluster_of_rank
from autotune.schema.run import Event, Failure, Rank, Run

from .device import claim_device
from .failures import failure_of, out_of_memory_cause
from .internals.caches import clear_dtensor_caches_of_backward, release_cached_gpu_memory
from .kernels import flash_replaced
from .occupancy import shortage_before_run
from .precision.widened import widened_if_lacking


def run_on_device(
    run: Run,
    rank: Rank,
    join_group: Callable[[torch.device], AbstractContextManager[None]],
    work: Callable[[Run, torch.device], Iterator[Event]],
) -> Iterator[Event]:
    """Claim the rank's device, join its group, and yield the work's events or failure."""
    cluster = cluster_of_rank(run.problem, run.recipe, rank.index)
    with ExitStack() as stack:
        try:
            device = claim_device(cluster.platform, rank.device_index)
            stack.enter_context(_caches_emptied(device))
            shortage = shortage_before_run(device, cluster.memory_bytes)
            if shortage is not None and shortage.is_large:
                yield shortage.failure("so the run was not started")
                return
            stack.enter_context(join_group(device))
        except Exception as error:
            if out_of_memory_cause(error) is None:
                raise
            # The recipe has allocated nothing yet, so it is not to blame.
            message = (
                f"The GPU was full before the run began. Stop the process that holds it. {error}"
            )
            yield Failure(status="failed", message=message, of_machine=True)
            return

        stack.enter_context(widened_if_lacking(run.recipe, cluster))
        if device.type == "cuda":
            stack.callback(clear_dtensor_caches_of_backward, device)
        if run.recipe.compile or run.recipe.attention_kernel == "flex":
            stack.callback(torch.compiler.reset)  # compiled code holds this run's process groups
        try:
            if not run.problem.trials_in_transformers:  # it calls the packages itself
                stack.enter_context(flash_replaced(run.recipe.attention_kernel))
            yield from work(run, device)
        except Exception as error:
            # Reported before the group is torn down: that can hang, and it makes the other ranks
            # fail too.
            yield failure_of(error, shortage)
        except SystemExit as error:
            if not plugin_fault(error):
                raise
            yield failure_of(error)


@contextmanager
def _caches_emptied(device: torch.device) -> Iterator[None]:
    """Empty torch's caches of GPU memory before and after the block.

    NCCL and other processes allocate outside torch's cache, and cannot make it give memory back.
    """
    if device.type != "cuda":
        yield
        return
    release_cached_gpu_memory()
    torch.cuda.set_per_process_memory_fraction(1.0, device)  # this lifts the last run's limit
    try:
        yield
    finally:
        release_cached_gpu_memory()
