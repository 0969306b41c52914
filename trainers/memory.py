"""A memory meter measures a run's peak and enforces the limit on it."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, Protocol
from unittest import mock

import torch

from autotune.schema.units import format_bytes

from .internals.caches import release_cached_gpu_memory
from .internals.compiler import compiled_buffers_dispatched
from .internals.dispatch import (
    TorchDispatchMode,
    active_fake_mode,
    has_wrapper_subclass,
    is_traceable_wrapper_subclass,
    tree_leaves,
)
from .internals.gloo import wait_for_gloo_threads
from .offload.host import is_offloaded

Cause = Literal["returned", "resized", "freed"]
"""It says why the size of a storage changed."""


class MemoryMeter(Protocol):
    """A meter counts a device's memory, and raises torch.OutOfMemoryError over the limit."""

    @property
    def peak_bytes(self) -> int:
        """Return the most memory that the run has held so far."""

    @property
    def allocated_bytes(self) -> int:
        """Return the most memory that live tensors have taken so far."""

    def watching(self) -> AbstractContextManager[None]:
        """Return a context whose work is sure to be counted. It may be slow, so never time it."""


def memory_meter(device: torch.device, limit_bytes: int) -> MemoryMeter:
    """Return a new meter for the device."""
    if device.type == "cuda":
        return ReservedBytes(device, limit_bytes)
    return LiveTensorBytes(limit_bytes)


class ReservedBytes:
    """On a GPU, the caching allocator keeps the count and the limit at no cost."""

    def __init__(self, device: torch.device, limit_bytes: int) -> None:
        self._device = device
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        release_cached_gpu_memory()  # what the matmul probe reserved is not the recipe's
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total_bytes), device)
        torch.cuda.reset_peak_memory_stats(device)

    @property
    def peak_bytes(self) -> int:
        """Return the most memory that the allocator has reserved."""
        return torch.cuda.max_memory_reserved(self._device)

    @property
    def allocated_bytes(self) -> int:
        """Return the most memory that live tensors have taken."""
        return torch.cuda.max_memory_allocated(self._device)

    def watching(self) -> AbstractContextManager[None]:
        """Return an empty context, since the allocator always counts."""
        return nullcontext()


class StorageWatcher(TorchDispatchMode):
    """A watcher follows each CPU storage from the operator that makes it to its end.

    It does not see scratch memory inside a kernel, offloaded tensors, or the work of offload's
    threads.
    """

    supports_higher_order_operators = True  # compiled recompute calls one

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake_mode = active_fake_mode()
        self._bytes_by_storage: dict[int, int] = {}
        self._lock = threading.RLock()  # gloo's threads free tensors too

    def changed(self, key: int, growth_bytes: int, cause: Cause) -> None:
        """Note that the storage whose id is `key` has grown or shrunk."""
        raise NotImplementedError

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run one operator. A subclass may watch or replace the call."""
        return func(*args, **kwargs)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let torch.compile work while memory is watched.

        Otherwise it would step aside, and compile later in a timed step.
        """
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Follow the storages that this thread makes or resizes in the block."""
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            self._count(storage, "resized")
            return resized

        # FSDP frees and restores gathered weights by resizing their storage, which is not an
        # operator.
        with (
            mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
            compiled_buffers_dispatched(),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_wrapper_subclass(types):
            return NotImplemented  # a DTensor unwraps itself, and its local operators come here
        if active_fake_mode() is not self._fake_mode:
            # DTensor is inferring shapes, on fake tensors of the global size.
            return func(*args, **(kwargs or {}))
        result = self.call(func, args, kwargs or {})
        outputs = [result] if isinstance(result, torch.Tensor) else tree_leaves(result)
        for output in outputs:
            if _is_plain_cpu_tensor(output):
                self._count(output.untyped_storage(), "returned")
        return result

    def _count(self, storage: torch.UntypedStorage, cause: Cause) -> None:
        if is_offloaded(storage):
            return
        key, size_bytes = id(storage), storage.nbytes()
        with self._lock:
            if key not in self._bytes_by_storage:
                weakref.finalize(storage, self._forget, key)
            growth_bytes = size_bytes - self._bytes_by_storage.get(key, 0)
            self._bytes_by_storage[key] = size_bytes
            if growth_bytes:
                self.changed(key, growth_bytes, cause)

    def _forget(self, key: int) -> None:
        with self._lock:
            self.changed(key, -self._bytes_by_storage.pop(key), "freed")


def _is_plain_cpu_tensor(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and value.device.type == "cpu"
        and not is_traceable_wrapper_subclass(value)
    )


class LiveTensorBytes(StorageWatcher):
    """On a CPU, the peak is that of the live tensors."""

    def __init__(self, limit_bytes: int) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._limit_bytes = limit_bytes
        self._live_bytes = 0
        self._after_collective = False

    @property
    def allocated_bytes(self) -> int:
        """Return the peak, since a CPU has no cache of reserved memory."""
        return self.peak_bytes

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run one operator, after gloo's threads if it is the first to follow a collective.

        Otherwise the tensors that they still hold would add to the peak on a busy machine.
        """
        if "c10d" in func.namespace:
            self._after_collective = True
        elif self._after_collective:
            # Views and copies may still be a part of the collective.
            is_view_or_copy = (
                getattr(func, "is_view", False) or func is torch.ops.aten.copy_.default
            )
            if not is_view_or_copy:
                self._after_collective = False
                wait_for_gloo_threads()
        return func(*args, **kwargs)

    def changed(self, key: int, growth_bytes: int, cause: Cause) -> None:
        """Update the peak, and raise torch.OutOfMemoryError over the limit."""
        self._live_bytes += growth_bytes
        live_bytes = self._live_bytes
        self.peak_bytes = max(self.peak_bytes, live_bytes)
        if growth_bytes > 0 and live_bytes > self._limit_bytes:
            raise torch.OutOfMemoryError(
                f"Tensors reached {format_bytes(live_bytes)}, "
                f"over the limit of {format_bytes(self._limit_bytes)}."
            )
