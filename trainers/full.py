"""`trainer=full`: the whole job for a few steps, measured."""

import math
import time
import traceback
from collections.abc import Iterator
from contextlib import nullcontext

import torch
import torch.distributed as dist

from autotune.rules.legality import check_recipe
from autotune.schema.recipe import Precision
from autotune.schema.run import Event, Failure, Rank, Run, Started, Step

from .device import claim_device, device_name, matmul_flops_per_s, synchronize
from .group import process_group
from .internals import all_gather_single, graphs_compiled
from .memory import memory_meter
from .training import Training


def train(run: Run, rank: Rank) -> Iterator[Event]:
    """One rank of a run. Every rank of the gang must read this to its end."""
    check_recipe(run.problem, run.recipe, for_trials=True)
    cluster = run.problem.cluster
    device = claim_device(cluster.platform, rank.device_index)
    with process_group(rank, cluster.devices, device):
        try:
            yield from _measure(run, device)
        except Exception as error:
            # Reported before the group is torn down: that can hang, and it makes the other ranks fail too.
            yield _failure(error)
        finally:
            if run.recipe.compile:
                torch.compiler.reset()  # compiled code holds this run's process groups


def _measure(run: Run, device: torch.device) -> Iterator[Event]:
    cluster, precision = run.problem.cluster, run.recipe.precision
    peak_flops_per_s = cluster.peak_flops_per_s(precision) or _measured_peak_flops_per_s(device, precision)
    yield Started(device_name=device_name(device), peak_flops_per_s=peak_flops_per_s)

    training = Training(run, device)
    meter = memory_meter(device, cluster.memory_bytes)
    with meter.watching():
        training.materialize()
    for number in range(1, run.steps + 1):
        warmup = number <= run.warmup_steps
        batch, graphs = training.batch(number), graphs_compiled()
        dist.barrier()
        synchronize(device)
        start_s = time.perf_counter()
        with meter.watching() if warmup else nullcontext():
            loss, grad_norm = training.step(batch)
        synchronize(device)
        time_s = time.perf_counter() - start_s

        figures = [loss.item(), time_s, meter.peak_bytes, graphs_compiled() - graphs]
        losses, times_s, peaks_bytes, new_graphs = _from_every_rank(figures, device)
        step = Step(
            number=number,
            loss=losses.mean().item(),
            grad_norm=grad_norm.item(),
            time_s=times_s.max().item(),
            warmup=warmup or bool(new_graphs.any()),  # a step that compiles is never timed
            peak_bytes=int(peaks_bytes.max()),
        )
        if not math.isfinite(step.loss + step.grad_norm):
            message = f"At step {number} the loss is {step.loss:.4g} and the gradient norm {step.grad_norm:.4g}."
            yield Failure(status="rejected", message=message)
            return
        yield step


def _measured_peak_flops_per_s(device: torch.device, precision: Precision) -> float:
    """Rank 0 measures while the others wait, so that ranks on shared cores do not lower the peak."""
    rate = matmul_flops_per_s(device, precision) if dist.get_rank() == 0 else 0.0
    return _from_every_rank([rate], device).max().item()


def _from_every_rank(figures: list[float], device: torch.device) -> torch.Tensor:
    """One row a figure, one column a rank."""
    mine = torch.tensor(figures, dtype=torch.float64, device=device)
    gathered = mine.new_empty(dist.get_world_size() * len(figures))
    all_gather_single(gathered, mine)
    return gathered.view(-1, len(figures)).T


def _failure(error: Exception) -> Failure:
    # The CUDA libraries allocate outside torch's allocator, and say that they could not only in their messages.
    signs = ("CUDA error: out of memory", "HIP error: out of memory", "'out of memory'", "_STATUS_ALLOC_FAILED")
    cause: BaseException | None = error
    while cause is not None:  # a pipeline stage and the compiler each wrap what they catch
        if isinstance(cause, torch.OutOfMemoryError) or any(sign in str(cause) for sign in signs):
            return Failure(status="oom", message=str(cause))
        cause = cause.__cause__ or cause.__context__
    return Failure(status="failed", message=f"{type(error).__name__}: {error}", traceback=traceback.format_exc())
