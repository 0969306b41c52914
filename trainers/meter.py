"""The meter prints the line that `trainer=command` reads from a training script.

This file needs only torch, so it can be copied beside the script.

    from autotune.trainers.meter import log_step

    log_step(loss)  # after each optimizer step, on every rank
"""

import json
import resource
import sys
import time
from typing import SupportsFloat

import torch


class Meter:
    """A meter numbers and times a script's steps. Its clock starts when it is made."""

    def __init__(self) -> None:
        self._steps = 0
        self._start_s = time.perf_counter()

    def log_step(self, loss: SupportsFloat | None = None) -> None:
        """Print a step's number, its time, the peak memory so far and any loss, as JSON.

        A step is all that happened since the last call, including the loading of its data.
        """
        on_a_gpu = torch.cuda.is_initialized()
        if on_a_gpu:
            torch.cuda.synchronize()
        end_s = time.perf_counter()
        self._steps += 1
        figures = {
            "step": self._steps,
            "step_time_s": end_s - self._start_s,
            "peak_bytes": most_reserved_bytes() if on_a_gpu else most_resident_bytes(),
        }
        if loss is not None:
            figures["loss"] = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
        # One write keeps the lines of different ranks from mixing.
        sys.stdout.write(json.dumps({"autotune": figures}) + "\n")
        sys.stdout.flush()
        self._start_s = end_s


def most_reserved_bytes() -> int:
    """Return the peak of any GPU: a script may use one that is not its current."""
    return max(torch.cuda.max_memory_reserved(index) for index in range(torch.cuda.device_count()))


def most_resident_bytes() -> int:
    """Return the peak of this whole process."""
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def has_non_finite_weights(model: torch.nn.Module) -> bool:
    """Look at this rank's smallest trained weight, which costs next to nothing."""
    shards = [_local_shard(weight) for weight in model.parameters() if weight.requires_grad]
    smallest = min((shard for shard in shards if shard.numel()), key=torch.numel, default=None)
    return smallest is not None and not smallest.detach().isfinite().all()


def _local_shard(weight: torch.Tensor) -> torch.Tensor:
    shard = getattr(weight, "ds_tensor", weight)  # ZeRO-3 keeps it there
    local: torch.Tensor = shard.to_local() if hasattr(shard, "to_local") else shard  # FSDP2
    return local


log_step = Meter().log_step
