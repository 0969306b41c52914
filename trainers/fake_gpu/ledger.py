"""Count the live storages of a fake GPU, as `torch.cuda.memory_allocated` does on a real one."""

import weakref
from collections import Counter
from dataclasses import dataclass

import torch

# The caching allocator rounds every request up to a multiple of this.
BLOCK_BYTES = 512


@dataclass
class Label:
    """A label says what one storage is."""

    kind: str
    """The operator that made it, with its shape and dtype."""
    category: str
    """What it is for, which may become known only after the peak."""


class Ledger:
    """The storages that are alive, and the most that there has been since `reset_peak`."""

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self.category = "buffers"
        """The category of new storages."""
        self._live: dict[int, tuple[Label, int]] = {}
        self._at_peak: list[tuple[Label, int]] | None = None  # None while the peak is now

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        return id(storage) in self._live

    def add(self, storage: torch.UntypedStorage, kind: str) -> None:
        """Count a new storage until it is freed."""
        self._live[id(storage)] = (Label(kind, self.category), 0)
        weakref.finalize(storage, self._remove, id(storage))
        self.update(storage)

    def update(self, storage: torch.UntypedStorage) -> None:
        """Read a storage's size again. FSDP frees and gathers weights by resizing them."""
        if storage in self:
            self._resize(id(storage), -(-storage.nbytes() // BLOCK_BYTES) * BLOCK_BYTES)

    def categorise(self, storage: torch.UntypedStorage, category: str) -> None:
        """State what a live storage is for."""
        if storage in self:
            self._live[id(storage)][0].category = category

    def reset_peak(self) -> None:
        """Take what is alive now for the peak."""
        self.peak_bytes = self.allocated_bytes
        self._at_peak = None

    def at_peak(self, key: str) -> dict[str, int]:
        """Return the bytes at the peak by the labels' `kind` or `category`, the largest first."""
        sizes: Counter[str] = Counter()
        for label, size_bytes in self._live.values() if self._at_peak is None else self._at_peak:
            sizes[getattr(label, key)] += size_bytes
        return dict((+sizes).most_common())

    def _resize(self, key: int, new_bytes: int) -> None:
        label, old_bytes = self._live[key]
        if new_bytes < old_bytes and self._at_peak is None:
            self._at_peak = list(self._live.values())
        self._live[key] = (label, new_bytes)
        self.allocated_bytes += new_bytes - old_bytes
        if self.allocated_bytes > self.peak_bytes:
            self.reset_peak()

    def _remove(self, key: int) -> None:
        self._resize(key, 0)
        del self._live[key]
