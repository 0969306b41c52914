"""This module times a call, with the work that it queues on the device."""

import time
from collections.abc import Callable

import torch

from ..device import synchronize

Call = Callable[[], object]


def mean_s(call: Call, count: int, device: torch.device) -> float:
    """Return the mean time of `count` calls in a row."""
    synchronize(device)
    start_s = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start_s) / count
