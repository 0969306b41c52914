"""Count the live storages of a fake GPU, as `torch.cuda.memory_allocated` does on a real one."""

import weakref
from collections import Counter

import torch

# The caching allocator rounds every request up to a multiple of this.
BLOCK_BYTES = 512


class Ledger:
    """The storages that are alive, and the most that there has been since `reset_peak`."""

    def __init__(self) -> None:
        self.allocated_bytes = 0
        self.peak_bytes = 0
        self._live: dict[int, tuple[str, int]] = {}
        self._at_peak: list[tuple[str, int]] = []

    def add(self, storage: torch.UntypedStorage, kind: str) -> None:
        """Count a storage until it is freed, unless it is counted already."""
        if id(storage) not in self._live:
            self._live[id(storage)] = (kind, 0)
            weakref.finalize(storage, self._remove, id(storage))
        self.update(storage)

    def update(self, storage: torch.UntypedStorage) -> None:
        """Read a storage's size again. FSDP frees and gathers weights by resizing them."""
        if id(storage) not in self._live:
            return
        kind, old_bytes = self._live[id(storage)]
        new_bytes = -(-storage.nbytes() // BLOCK_BYTES) * BLOCK_BYTES
        self._live[id(storage)] = (kind, new_bytes)
        self.allocated_bytes += new_bytes - old_bytes
        if self.allocated_bytes > self.peak_bytes:
            self.reset_peak()

    def reset_peak(self) -> None:
        """Take what is alive now for the peak."""
        self.peak_bytes = self.allocated_bytes
        self._at_peak = list(self._live.values())

    def at_peak(self) -> dict[str, int]:
        """Return the bytes of each kind of storage at the peak, with the largest first."""
        sizes: Counter[str] = Counter()
        for kind, size_bytes in self._at_peak:
            sizes[kind] += size_bytes
        return dict(sizes.most_common())

    def _remove(self, key: int) -> None:
        self.allocated_bytes -= self._live.pop(key)[1]
