"""Read the figures in the message that torch's caching allocator raises when it runs out.

Up to torch 2.0, it goes on with `(GPU 0; 79.15 GiB total capacity; 70.00 GiB already allocated;`.
From 2.1 it has sentences, and lists the processes on the GPU. With `backend:cudaMallocAsync` it is
a table of four figures.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

from autotune.schema.units import GIB, MIB

BYTES_BY_UNIT = {"bytes": 1, "KiB": 2**10, "MiB": MIB, "GiB": GIB}
# A terminal may have wrapped the message anywhere, so the patterns are for text without spaces.
LAYOUT = re.compile(r"[\s│┃]+")
OPENINGS = ("Triedtoallocate", "wouldexceedallowedmemory")
START = re.compile("|".join(r"[\s│┃]*".join(opening) for opening in OPENINGS))
SIZE = r"(\d{1,15}(?:\.\d+)?)(bytes|KiB|MiB|GiB)"
MAX_MESSAGE_CHARS = 8000
ROUNDING_BYTES = 0.02 * GIB  # Each figure has two decimals.
# Where no process is listed as its own, more than this beside torch's memory is no mere context.
MOST_OUTSIDE_TORCH_BYTES = 4 * GIB
MOST_OUTSIDE_TORCH_SHARE = 0.15
# The driver holds up to this much that it counts against no process.
MOST_DRIVER_BYTES = GIB


@dataclass(frozen=True, kw_only=True)
class DeviceMemory:
    """This is what one GPU held when an allocation failed, as torch measured it."""

    gpu: int | None
    capacity_bytes: float
    free_bytes: float
    allocated_bytes: float
    """The live tensors."""
    unused_bytes: float
    """What torch had reserved, and no tensor used."""
    process_bytes: float | None = None
    """All that the failing process held, if the message says."""
    listed_bytes: tuple[float, ...] = ()
    """What each of the other processes that the message lists held."""
    private_pool_bytes: float = 0
    """The part of the live tensors that CUDA graphs held."""
    allowed_bytes: float | None = None
    """The cap of `set_per_process_memory_fraction`."""
    is_before_torch_2_1: bool = False

    @property
    def other_processes_bytes(self) -> float:
        """What other processes held. Any that the message does not list are inferred."""
        listed_bytes = sum(self.listed_bytes)
        if self.process_bytes is not None:
            unlisted_bytes = self._used_bytes - self.process_bytes - listed_bytes
            return listed_bytes + (unlisted_bytes if unlisted_bytes > MOST_DRIVER_BYTES else 0)
        rest_bytes = self._beside_torch_bytes - listed_bytes
        most_bytes = min(MOST_OUTSIDE_TORCH_BYTES, MOST_OUTSIDE_TORCH_SHARE * self.capacity_bytes)
        if rest_bytes > max(most_bytes, 2 * MOST_DRIVER_BYTES):
            return self._beside_torch_bytes - MOST_DRIVER_BYTES
        return listed_bytes

    @property
    def are_others_inferred(self) -> bool:
        """Whether some of `other_processes_bytes` is in use by no process that is listed."""
        return self.other_processes_bytes > sum(self.listed_bytes)

    @property
    def outside_torch_bytes(self) -> float:
        """What the process's CUDA context, NCCL and other libraries held, with the driver."""
        return max(0.0, self._beside_torch_bytes - self.other_processes_bytes)

    @property
    def _used_bytes(self) -> float:
        return self.capacity_bytes - self.free_bytes

    @property
    def _beside_torch_bytes(self) -> float:
        return self._used_bytes - self.allocated_bytes - self.unused_bytes


@dataclass(frozen=True)
class AllocatorMessage:
    """This is one message, which a log may have cut short."""

    requested_bytes: float | None
    memory: DeviceMemory | None
    preceding_text: str
    """What its rank wrote since its previous message, which ends with the traceback."""


def allocator_messages(text: str, most: int) -> list[AllocatorMessage]:
    """Return the last so many messages in one rank's output, in their order."""
    pieces = START.split(text)[-most - 1 :]
    messages = []
    for before, after in pairwise(pieces):
        message = LAYOUT.sub("", after[:MAX_MESSAGE_CHARS])
        if message.startswith(".(outofmemory)"):
            requested_bytes, memory = _size("Requested:{}", message), _async_memory(message)
        else:
            requested_bytes, memory = _size("^{}", message), _memory(message)
        messages.append(AllocatorMessage(requested_bytes, memory, before))
    return messages


def _async_memory(message: str) -> DeviceMemory | None:
    """Return the figures of cudaMallocAsync, which does not say what its pool held unused."""
    capacity_bytes = _size("Devicelimit:{}", message)
    allocated_bytes = _size("Currentlyallocated:{}", message)
    free_bytes = _size(r"Free\(accordingtoCUDA\):{}", message)
    if not capacity_bytes or allocated_bytes is None or free_bytes is None:
        return None
    limit_bytes = _size(r"memoryfraction\):{}", message)
    return DeviceMemory(
        gpu=None,
        capacity_bytes=capacity_bytes,
        free_bytes=free_bytes,
        allocated_bytes=allocated_bytes,
        unused_bytes=0,
        allowed_bytes=limit_bytes if limit_bytes and limit_bytes < capacity_bytes else None,
    )


def _memory(message: str) -> DeviceMemory | None:
    # Torch 2.1 spells it "capacty".
    capacity_bytes = _size("totalcapaci?tyof{}", message) or _size(";{}totalcapacity", message)
    free_bytes = _size("{}(?:is)?free", message)
    allocated_bytes = _size("{}(?:isallocatedbyPyTorch|alreadyallocated)", message)
    unused_bytes = _size("{}(?:isreservedbyPyTorchbutunallocated|cached)", message)
    reserved_bytes = _size("{}reservedintotal", message)
    if not capacity_bytes or free_bytes is None or allocated_bytes is None:
        return None
    if reserved_bytes is not None:
        unused_bytes = max(0.0, reserved_bytes - allocated_bytes)
    if unused_bytes is None:
        return None

    process_bytes, listed_bytes = _processes(
        message, allocated_bytes + unused_bytes, capacity_bytes
    )
    gpu = re.search(r"GPU(\d{1,4})(?:;|has)", message)
    return DeviceMemory(
        gpu=int(gpu[1]) if gpu else None,
        capacity_bytes=capacity_bytes,
        free_bytes=free_bytes,
        allocated_bytes=allocated_bytes,
        unused_bytes=unused_bytes,
        process_bytes=process_bytes,
        listed_bytes=listed_bytes,
        private_pool_bytes=_size("with{}allocatedinprivatepools", message) or 0,
        allowed_bytes=_size("{}allowed;", message),
        is_before_torch_2_1="alreadyallocated" in message,
    )


def _processes(
    message: str, reserved_bytes: float, capacity_bytes: float
) -> tuple[float | None, tuple[float, ...]]:
    """Return what the failing process held, if that is known, and what each other one did."""
    # Under Windows and WSL, the driver gives each process 2**64 bytes.
    listed = [size for size in _sizes(r"Process\d+has{}", message) if size <= capacity_bytes]
    own_bytes = _size("thisprocesshas{}", message)
    if own_bytes is None:
        # In a container the driver knows the process by another id, so torch lists it as a
        # stranger. It is the smallest that can hold what torch has reserved.
        large_enough = [size for size in listed if size >= reserved_bytes - ROUNDING_BYTES]
        own_bytes = min(large_enough, default=None)
        if own_bytes is not None:
            listed.remove(own_bytes)
    elif own_bytes > capacity_bytes:
        own_bytes = None
    return own_bytes, tuple(listed)


def _sizes(pattern: str, message: str) -> list[float]:
    """Return the bytes of each size that stands at the {} of the pattern."""
    found = re.findall(pattern.format(SIZE), message)
    return [float(number) * BYTES_BY_UNIT[unit] for number, unit in found]


def _size(pattern: str, message: str) -> float | None:
    return next(iter(_sizes(pattern, message)), None)
