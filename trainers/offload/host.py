"""The host's memory and its disk: room that is counted, so that a run is out of memory before the machine is."""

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

SPARE_BYTES = 256 * MIB  # of the machine's memory, whatever the cluster's config allows

_OFFLOADED: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


class HostIsFull(torch.OutOfMemoryError):
    """Its memory or its disk, and not the device's memory."""


def is_offloaded(storage: UntypedStorage) -> bool:
    """On a CPU nothing else tells it from the device's own."""
    return storage in _OFFLOADED


def as_tensor(storage: UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    """Flat, and with a version of its own: autograd does not see what is written through it."""
    device = "cpu" if storage.device.type == "meta" else storage.device  # that is a fake tensor's
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


class Room:
    """One rank's share of a node's limit."""

    def __init__(self, setting: str, node_bytes: int | None, ranks: int) -> None:
        self.peak_bytes = self._live_bytes = 0
        self._setting, self._limit_bytes = setting, node_bytes and node_bytes // ranks
        self._lock = threading.RLock()

    def check(self, size_bytes: int) -> None:
        if self._limit_bytes is not None and self._live_bytes + size_bytes > self._limit_bytes:
            raise HostIsFull(
                f"Offloaded tensors reached {format_bytes(self._live_bytes + size_bytes)}, over this rank's share of "
                f"{self._setting}, {format_bytes(self._limit_bytes)}."
            )

    def hold(self, storage: UntypedStorage, size_bytes: int) -> None:
        _OFFLOADED.add(storage)
        weakref.finalize(storage, self._count, -size_bytes)
        self._count(size_bytes)

    def _count(self, size_bytes: int) -> None:
        with self._lock:
            self._live_bytes += size_bytes
            self.peak_bytes = max(self.peak_bytes, self._live_bytes)


class Host:
    def __init__(self, cluster: Cluster) -> None:
        self.memory = Room(
            "cluster.host_memory", cluster.host_capacity_bytes, cluster.devices_on_a_node
        )
        self.disk = Room("cluster.disk", cluster.disk_bytes, cluster.devices_on_a_node)
        self._cluster, self._most_bytes = cluster, 0

    def thread(self, name: str, prepare: Callable[[], None] | None = None) -> Executor:
        """For work that runs beside the device's."""
        return ThreadPoolExecutor(1, name, prepare)

    def in_memory(self, count: int, dtype: torch.dtype, *, pinned: bool = False) -> Tensor:
        """Uninitialised. A GPU copies at its link's full rate only from and to what is `pinned`."""
        size_bytes = count * dtype.itemsize
        if pinned and self._cluster.platform != "cpu":
            taken_bytes = 1 << (size_bytes - 1).bit_length()  # torch's cache rounds up
            self._check(taken_bytes)
            storage = torch.empty(size_bytes, dtype=torch.uint8, pin_memory=True).untyped_storage()
        else:
            self._check(taken_bytes := size_bytes)
            storage = UntypedStorage(size_bytes)
        self.memory.hold(storage, taken_bytes)
        return as_tensor(storage, dtype)

    def in_pieces(self, size_bytes: int) -> list[Tensor]:
        """Pinned bytes that torch's cache rounds up by an eighth at most: three powers of two, and the rest."""
        sizes: list[int] = []
        while rest := size_bytes - sum(sizes):
            sizes.append(1 << (rest.bit_length() - 1) if len(sizes) < 3 else rest)
        return [self.in_memory(size, torch.uint8, pinned=True) for size in sizes]

    def locked(self, count: int, dtype: torch.dtype) -> Tensor:
        """Pinned at its exact size. That is slow, so it is for what lasts."""
        if self._cluster.platform == "cpu":
            return self.in_memory(count, dtype)
        self._check(size_bytes := count * dtype.itemsize)
        pages = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE)
        storage = torch.frombuffer(pages, dtype=torch.uint8).untyped_storage()
        torch.cuda.check_error(
            torch.cuda.cudart().cudaHostRegister(storage.data_ptr(), size_bytes, 0)
        )
        weakref.finalize(storage, _unlock, storage.data_ptr(), pages)
        self.memory.hold(storage, size_bytes)
        return as_tensor(storage, dtype)

    def _check(self, size_bytes: int) -> None:
        self.memory.check(size_bytes)
        if (
            self.memory.peak_bytes > self._most_bytes or size_bytes > SPARE_BYTES
        ):  # else it reuses what was freed
            self._most_bytes = self.memory.peak_bytes
            _check_the_machine(size_bytes * self._cluster.devices_on_a_node)

    def on_disk(self, count: int, dtype: torch.dtype) -> Tensor:
        """A mapped file, of zeros. It loses its name at once, so the system frees it however this process ends."""
        size_bytes, folder = (
            count * dtype.itemsize,
            self._cluster.disk_path or tempfile.gettempdir(),
        )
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
    """It is given the pages so that they outlive their registration."""
    torch.cuda.cudart().cudaHostUnregister(address)


def _check_the_machine(size_bytes: int) -> None:
    if (free_bytes := _available_bytes()) is not None and size_bytes + SPARE_BYTES > free_bytes:
        raise HostIsFull(
            f"This machine has only {format_bytes(free_bytes)} of memory left to offload to. "
            "Set cluster.host_memory to what it really has."
        )


def _available_bytes() -> int | None:
    """The least of what the system and this process's control group can still give."""
    figures = []
    with suppress(OSError, IndexError):
        figures.append(
            1024 * int(re.findall(r"MemAvailable:\s*(\d+)", Path("/proc/meminfo").read_text())[0])
        )
    left_bytes = memory_left_bytes()
    if left_bytes is not None:
        figures.append(int(left_bytes))
    return min(figures, default=None)
