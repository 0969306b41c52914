"""Copies between the device and the host run beside the compute, on a thread and a stream."""

from collections.abc import Sequence
from concurrent.futures import Executor

import torch
from torch import Tensor

from .host import Host

Copies = Sequence[tuple[Tensor, Tensor]]
"""Each is a target and its source."""


class Transfer:
    """A transfer is a list of copies that has been started.

    It keeps its tensors alive until it is waited for, so the allocator cannot hand one out again
    too early.
    """

    def __init__(self, copies: Copies, thread: Executor, stream: torch.cuda.Stream | None) -> None:
        self._copies = copies
        self._stream = stream
        # It must not begin before the kernels that write its sources, or that last used its
        # targets' memory.
        self._ready: torch.cuda.Event | None = None
        if stream is not None:
            self._ready = torch.cuda.current_stream(stream.device).record_event()
        self.done = thread.submit(self._copy)

    def wait(self) -> None:
        """Wait for the copies to finish, and let go of their tensors."""
        self.done.result()
        self._copies = ()

    def _copy(self) -> None:
        if self._stream is None or self._ready is None:
            for target, source in self._copies:
                target.copy_(source)
            return
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            self._stream.wait_event(self._ready)
            for target, source in self._copies:
                target.copy_(source, non_blocking=True)
            self._stream.synchronize()


class Link:
    """A link runs the transfers of one direction in order.

    It has a thread beside its stream, because a copy from a file blocks whoever issues it.
    """

    def __init__(self, host: Host, device: torch.device) -> None:
        self._thread = host.thread("offload")
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, copies: Copies) -> Transfer:
        """Start the copies, and return at once."""
        return Transfer(copies, self._thread, self._stream)
