"""The host's memory and disk are counted, so that a run is out of memory before the machine is."""

import mmap
import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, UntypedStorage

from autotune.schema.cgroups import memory_left_bytes
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.units import MIB, format_bytes

# This much of the machine's memory stays free, whatever the cluster's config allows.
SPARE_BYTES = 256 * MIB

_OFFLOADED: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


class HostIsFull(torch.OutOfMemoryError):
    """The host's memory or its disk has run out, and not the device's memory."""


def is_offloaded(storage: UntypedStorage) -> bool:
    """Return whether the storage is the host's. On a CPU device nothing else shows that."""
    return storage in _OFFLOADED


def as_tensor(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Return a flat tensor over the storage.

    It has a version counter of its own, so autograd does not see what is written through it.
    """
    # A fake CPU tensor's storage is on the meta device.
    device = "cpu" if storage.device.type == "meta" else storage.device
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


class Quota:
    """A quota counts a rank's offloaded bytes against its share of a node's capacity."""

    def __init__(self, setting: str, node_bytes: int | None, ranks: int) -> None:
        """`setting` is the config key that states `node_bytes`, and None means no limit."""
        self.peak_bytes = 0
        self._live_bytes = 0
        self._setting = setting
        self._limit_bytes = None if node_bytes is None else node_bytes // ranks
        self._lock = threading.RLock()

    def check(self, size_bytes: int) -> None:
        """Raise HostIsFull if this many more bytes would exceed the quota."""
        total_bytes = self._live_bytes + size_bytes
        if self._limit_bytes is not None and total_bytes > self._limit_bytes:
            raise HostIsFull(
                f"Offloaded tensors reached {format_bytes(total_bytes)}, over this rank's share of "
                f"{self._setting}, {format_bytes(self._limit_bytes)}."
            )

    def hold(self, storage: UntypedStorage, size_bytes: int) -> None:
        """Mark the storage as offloaded, and count its bytes until it is freed."""
        _OFFLOADED.add(storage)
        weakref.finalize(storage, self._count, -size_bytes)
        self._count(size_bytes)

    def _count(self, size_bytes: int) -> None:
        with self._lock:
            self._live_bytes += size_bytes
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)


class Host:
    """The host gives one rank the memory, disk space and threads that offload needs."""

    def __init__(self, cluster: Cluster) -> None:
        ranks = cluster.devices_on_a_node
        self.memory = Quota("cluster.host_memory", cluster.host_capacity_bytes, ranks)
        self.disk = Quota("cluster.disk", cluster.disk_bytes, ranks)
        self._cluster = cluster
        self._checked_peak_bytes = 0

    def thread(self, name: str, prepare: Callable[[], None] | None = None) -> Executor:
        """Return a new thread for work that runs beside the device's."""
        return ThreadPoolExecutor(1, name, prepare)

    def in_memory(self, count: int, dtype: torch.dtype, *, pinned: bool = False) -> Tensor:
        """Return an uninitialised, flat tensor in the host's memory.

        A GPU copies at its link's full rate only from and to memory that is `pinned`.
        """
        size_bytes = count * dtype.itemsize
        if pinned and self._cluster.platform != "cpu":
            taken_bytes = 1 << (size_bytes - 1).bit_length()  # torch's cache rounds up
            self._check(taken_bytes)
            storage = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True).untyped_storage()
        else:
            taken_bytes = size_bytes
            self._check(taken_bytes)
            storage = UntypedStorage(size_bytes)
        self.memory.hold(storage, taken_bytes)
        return as_tensor(storage, dtype)

    def in_pieces(self, size_bytes: int) -> list[Tensor]:
        """Return pinned bytes in up to four pieces: three powers of two, and the rest.

        Torch's cache rounds each up to a power of two, which so adds an eighth at most.
        """
        sizes_bytes: list[int] = []
        rest_bytes = size_bytes
        while rest_bytes and len(sizes_bytes) < 3:
            sizes_bytes.append(1 << (rest_bytes.bit_length() - 1))
            rest_bytes -= sizes_bytes[-1]
        if rest_bytes:
            sizes_bytes.append(rest_bytes)
        return [self.in_memory(size, torch.uint8, pinned=True) for size in sizes_bytes]

    def locked(self, count: int, dtype: torch.dtype) -> Tensor:
        """Return a tensor that is pinned at its exact size. That is slow, so it should last."""
        if self._cluster.platform == "cpu":
            return self.in_memory(count, dtype)
        size_bytes = count * dtype.itemsize
        self._check(size_bytes)
        pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        status = torch.cuda.cudart().cudaHostRegister(storage.data_ptr(), size_bytes, 0)
        torch.cuda.check_error(status)
        weakref.finalize(storage, _unlock, storage.data_ptr(), pages)
        self.memory.hold(storage, size_bytes)
        return as_tensor(storage, dtype)

    def _check(self, size_bytes: int) -> None:
        """Raise HostIsFull if the quota or the machine lacks this much memory."""
        self.memory.check(size_bytes)
        # Without a new peak, a small tensor only reuses memory that was freed.
        if self.memory.peak_bytes > self._checked_peak_bytes or size_bytes > SPARE_BYTES:
            self._checked_peak_bytes = self.memory.peak_bytes
            _check_the_machine(size_bytes * self._cluster.devices_on_a_node)

    def on_disk(self, count: int, dtype: torch.dtype) -> Tensor:
        """Return a tensor of zeros that is backed by a memory-mapped file.

        The file is unlinked at once, so the system frees it however this process ends.
        """
        size_bytes = count * dtype.itemsize
        folder = self._cluster.disk_path or tempfile.gettempdir()
        self.disk.check(size_bytes)
        if not os.access(folder, os.W_OK) or not Path(folder).is_dir():
            raise BadInput(f"cluster.disk_path={folder} is not a folder that can be written.")
        with tempfile.NamedTemporaryFile(prefix="autotune-offload-", dir=folder) as file:
            try:  # without its blocks, a full disk would kill the process at a later write
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, size_bytes)
            except OSError as error:
                raise HostIsFull(
                    f"{folder} has no room for offloaded state: {error.strerror}."
                ) from error
            storage = cast(UntypedStorage, UntypedStorage.from_file(file.name, True, size_bytes))
        self.disk.hold(storage, size_bytes)
        _check_the_machine(0)  # the folder may itself lie in memory
        return as_tensor(storage, dtype)


def _unlock(address: int, pages: mmap.mmap) -> None:
    """Unpin memory. `pages` is an argument so that it outlives its registration."""
    torch.cuda.cudart().cudaHostUnregister(address)


def _check_the_machine(size_bytes: int) -> None:
    free_bytes = _available_bytes()
    if free_bytes is not None and size_bytes + SPARE_BYTES > free_bytes:
        raise HostIsFull(
            f"This machine has only {format_bytes(free_bytes)} of memory left to offload to. "
            "Set cluster.host_memory to what it really has."
        )


def _available_bytes() -> int | None:
    """Return the least of what the system and this process's cgroup can still give."""
    figures = []
    with suppress(OSError, IndexError):
        meminfo = Path("/proc/meminfo").read_text()
        available_kib = int(re.findall(r"MemAvailable:\s*(\d+)", meminfo)[0])
        figures.append(1024 * available_kib)
    left_bytes = memory_left_bytes()
    if left_bytes is not None:
        figures.append(int(left_bytes))
    return min(figures, default=None)
