"""Prints the line that `trainer=command` reads. This file needs only torch, so it can be copied beside a script.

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
    def __init__(self) -> None:
        self._steps, self._start_s = 0, time.perf_counter()

    def log_step(self, loss: SupportsFloat | None = None) -> None:
        """A step is all that happened since the last call, the loading of its data too."""
        if on_a_gpu := torch.cuda.is_initialized():
            torch.cuda.synchronize()
        end_s, self._steps = time.perf_counter(), self._steps + 1
        figures = {
            "step": self._steps,
            "step_time_s": end_s - self._start_s,
            "peak_bytes": _most_reserved_bytes() if on_a_gpu else _most_resident_bytes(),
        }
        if loss is not None:
            figures["loss"] = float(loss.detach() if isinstance(loss, torch.Tensor) else loss)
        sys.stdout.write(
            json.dumps({"autotune": figures}) + "\n"
        )  # in one write, so that ranks do not mix theirs
        sys.stdout.flush()
        self._start_s = end_s


def _most_reserved_bytes() -> int:
    """A script may use a GPU that it never made the current one."""
    return max(torch.cuda.max_memory_reserved(index) for index in range(torch.cuda.device_count()))


def _most_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


log_step = Meter().log_step
