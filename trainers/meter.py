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
            "peak_bytes": _most_reserved_bytes() if on_a_gpu else _most_resident_bytes(),
        }
        if loss is not None:
            figures["loss"] = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
        # One write keeps the lines of different ranks from mixing.
        sys.stdout.write(json.dumps({"autotune": figures}) + "\n")
        sys.stdout.flush()
        self._start_s = end_s


def _most_reserved_bytes() -> int:
    """Return the peak of any GPU: a script may use one that is not its current."""
    return max(torch.cuda.max_memory_reserved(index) for index in range(torch.cuda.device_count()))


def _most_resident_bytes() -> int:
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


log_step = Meter().log_step
