"""Peak memory, and the limit on it."""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal, Protocol
from unittest import mock

import torch

from autotune.schema.units import format_bytes

from .internals import (
    TorchDispatchMode,
    active_fake_mode,
    compiled_buffers_dispatched,
    is_traceable_wrapper_subclass,
    release_cached_gpu_memory,
    tree_leaves,
)
from .offload.host import is_offloaded

Cause = Literal["returned", "resized", "freed"]
GLOO_TURN_S = 5e-4


class MemoryMeter(Protocol):
    """Going over the limit raises torch.OutOfMemoryError."""

    @property
    def peak_bytes(self) -> int: ...

    @property
    def allocated_bytes(self) -> int:
        """The most that live tensors took."""

    def watching(self) -> AbstractContextManager[None]:
        """Work that is sure to be counted. It may run slower, so it is never timed."""


def memory_meter(device: torch.device, limit_bytes: int) -> MemoryMeter:
    return (
        ReservedBytes(device, limit_bytes)
        if device.type == "cuda"
        else LiveTensorBytes(limit_bytes)
    )


class ReservedBytes:
    """On a GPU the caching allocator keeps the count and the limit, on every step and at no cost."""

    def __init__(self, device: torch.device, limit_bytes: int) -> None:
        self._device = device
        total_bytes = torch.cuda.get_device_properties(device).total_memory
        release_cached_gpu_memory()  # what the matmul probe reserved is not the recipe's
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit_bytes / total_bytes), device)
        torch.cuda.reset_peak_memory_stats(device)

    @property
    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved(self._device)

    @property
    def allocated_bytes(self) -> int:
        return torch.cuda.max_memory_allocated(self._device)

    def watching(self) -> AbstractContextManager[None]:
        return nullcontext()


class StorageWatcher(TorchDispatchMode):
    """Follows each CPU storage from the operator that returns it until it is freed.

    Scratch memory inside a kernel is not seen, and neither is what has been offloaded, or done on its threads.
    """

    supports_higher_order_operators = True  # compiled recompute calls one

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._fake_mode = active_fake_mode()
        self._bytes_by_storage: dict[int, int] = {}
        self._lock = threading.RLock()  # gloo's threads free tensors too

    def changed(self, key: int, growth_bytes: int, cause: Cause) -> None:
        """Of the storage with this id."""
        raise NotImplementedError

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        return func(*args, **kwargs)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch.compile would step aside while memory is watched, and compile in a timed step."""
        return True

    @contextmanager
    def watching(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def counted_resize(storage: torch.UntypedStorage, size: int) -> Any:
            resized = resize(storage, size)
            self._count(storage, "resized")
            return resized

        # FSDP frees and restores gathered weights by resizing their storage, which is not an operator.
        with (
            mock.patch.object(torch.UntypedStorage, "resize_", counted_resize),
            compiled_buffers_dispatched(),
            self,
        ):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return (
                NotImplemented  # a DTensor unwraps itself, and its local operators come back here
            )
        if (
            active_fake_mode() is not self._fake_mode
        ):  # DTensor infers shapes on fake tensors of the global size
            return func(*args, **(kwargs or {}))
        result = self.call(func, args, kwargs or {})
        for leaf in (result,) if isinstance(result, torch.Tensor) else tree_leaves(result):
            if (
                isinstance(leaf, torch.Tensor)
                and leaf.device.type == "cpu"
                and not is_traceable_wrapper_subclass(leaf)
            ):
                self._count(leaf.untyped_storage(), "returned")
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
        return self.peak_bytes

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Gloo's thread lets go of a collective's tensors only when it next has a core, so it is given one."""
        if "c10d" in func.namespace:
            self._after_collective = True
        elif (
            self._after_collective
            and not getattr(func, "is_view", False)
            and func is not torch.ops.aten.copy_.default
        ):
            self._after_collective = False  # views and copies may still be a part of it
            time.sleep(GLOO_TURN_S)
        return func(*args, **kwargs)

    def changed(self, key: int, growth_bytes: int, cause: Cause) -> None:
        self._live_bytes += growth_bytes
        live_bytes = self._live_bytes
        self.peak_bytes = max(self.peak_bytes, live_bytes)
        if growth_bytes > 0 and live_bytes > self._limit_bytes:
            raise torch.OutOfMemoryError(
                f"Tensors reached {format_bytes(live_bytes)}, over the limit of {format_bytes(self._limit_bytes)}."
            )
