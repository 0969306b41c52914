"""How long a call takes."""

import time
from collections.abc import Callable

import torch

from ..device import synchronize

Call = Callable[[], object]


def mean_s(call: Call, count: int, device: torch.device) -> float:
    synchronize(device)
    start_s = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start_s) / count
