"""The step clock times optimizer steps, and leaves the hook's own work out of them."""

import time
from typing import Any

import torch

from ..meter import most_reserved_bytes, most_resident_bytes


class StepClock:
    """A step is all that happens between two readings, including the loading of its data."""

    def __init__(self, on_gpus: bool) -> None:
        self._on_gpus = on_gpus
        self._start_s = time.perf_counter()

    def restart(self) -> None:
        """Begin the next step."""
        self._start_s = time.perf_counter()

    def read(self) -> dict[str, Any]:
        """Wait for the GPU, and return the step's time and the peak memory so far."""
        if not self._on_gpus:
            time_s = time.perf_counter() - self._start_s
            return {"time_s": time_s, "peak_bytes": most_resident_bytes()}
        torch.cuda.synchronize()
        time_s = time.perf_counter() - self._start_s
        gpus = range(torch.cuda.device_count())
        return {
            "time_s": time_s,
            "peak_bytes": most_reserved_bytes(),
            "gpus_used": sum(torch.cuda.max_memory_reserved(gpu) > 0 for gpu in gpus),
        }
