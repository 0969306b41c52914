"""Copies between the device and the host that run beside the compute."""

from collections.abc import Sequence
from concurrent.futures import Executor

import torch
from torch import Tensor

from .host import Host

Pairs = Sequence[tuple[Tensor, Tensor]]
"""Each is a target and its source."""


class Transfer:
    """It keeps its tensors alive until it is waited for, so the allocator cannot hand one out again too early."""

    def __init__(self, pairs: Pairs, thread: Executor, stream: torch.cuda.Stream | None) -> None:
        self._pairs, self._stream = pairs, stream
        # It must not begin before the kernels that write its sources, or that last used its targets' memory.
        self._ready = (
            None if stream is None else torch.cuda.current_stream(stream.device).record_event()
        )
        self.done = thread.submit(self._copy)

    def wait(self) -> None:
        self.done.result()
        self._pairs = ()

    def _copy(self) -> None:
        if self._stream is None or self._ready is None:
            for target, source in self._pairs:
                target.copy_(source)
            return
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            self._stream.wait_event(self._ready)
            for target, source in self._pairs:
                target.copy_(source, non_blocking=True)
            self._stream.synchronize()


class Link:
    """One direction. It has a thread beside its stream, because a copy from a file blocks whoever issues it."""

    def __init__(self, host: Host, device: torch.device) -> None:
        self._thread = host.thread("offload")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, pairs: Pairs) -> Transfer:
        return Transfer(pairs, self._thread, self._stream)
