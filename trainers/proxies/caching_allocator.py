"""A model of torch's CUDA caching allocator, with its default settings and no real memory.

It follows c10/cuda/CUDACachingAllocator.cpp. Each stream has a pool for small requests and one for
large ones. A request takes the smallest free block that holds it, and splits it. A freed block
merges with its free neighbours. Memory goes back to the driver only when a request would not fit.
"""

import math
from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field

from autotune.schema.units import MIB

# The sizes in c10/core/AllocatorConfig.h.
SMALLEST_BLOCK_BYTES = 512
LARGEST_SMALL_BYTES = MIB
SMALL_SEGMENT_BYTES = 2 * MIB
LARGE_SEGMENT_BYTES = 20 * MIB
OWN_SEGMENT_FROM_BYTES = 10 * MIB
OWN_SEGMENT_MULTIPLE_BYTES = 2 * MIB

ADDRESS_SPACE_BYTES = 20 * 2**40
"""The addresses of one expandable segment. Torch's are enough for the device, and so are these."""


class OutOfMemory(Exception):
    """A request does not fit under the limit, even with the cache emptied."""

    def __init__(self, wanted_bytes: int) -> None:
        self.wanted_bytes = wanted_bytes
        """The limit under which it would have fitted."""


@dataclass(eq=False, slots=True)
class Block:
    """A block is a range of one segment. Its neighbours are in the same segment."""

    pool: "Pool"
    address: int
    size_bytes: int
    is_mapped: bool = True
    """Only an expandable segment has addresses with no memory behind them."""
    is_free: bool = True
    before: "Block | None" = None
    after: "Block | None" = None

    def split(self, size_bytes: int) -> "Block":
        """Keep the first so many bytes, and return the rest as a free block."""
        rest = Block(
            self.pool, self.address + size_bytes, self.size_bytes - size_bytes, self.is_mapped
        )
        rest.before, rest.after = self, self.after
        if self.after:
            self.after.before = rest
        self.size_bytes, self.after = size_bytes, rest
        return rest


@dataclass(eq=False)
class Pool:
    """A pool holds one stream's free blocks, for either small or large requests."""

    is_small: bool
    cached: list[tuple[int, int, Block]] = field(default_factory=list)
    """The mapped ones, by size and then by address."""
    unmapped: dict[int, Block] = field(default_factory=dict)
    """The others, by address."""

    @property
    def page_bytes(self) -> int:
        """Return the size of a shared segment, which is also an expandable segment's page."""
        return SMALL_SEGMENT_BYTES if self.is_small else LARGE_SEGMENT_BYTES

    def add(self, block: Block) -> None:
        """Take in a free block that has no free neighbour of its kind."""
        if block.is_mapped:
            insort(self.cached, (block.size_bytes, block.address, block))
        else:
            self.unmapped[block.address] = block

    def remove(self, block: Block) -> None:
        """Take a free block out."""
        if block.is_mapped:
            del self.cached[bisect_left(self.cached, (block.size_bytes, block.address))]
        else:
            del self.unmapped[block.address]

    def merge(self, block: Block) -> Block:
        """Take in a free block, and return it merged with its free neighbours of the same kind."""
        before, after = block.before, block.after
        if before and before.is_free and before.is_mapped == block.is_mapped:
            self.remove(before)
            block.address, block.before = before.address, before.before
            block.size_bytes += before.size_bytes
            if block.before:
                block.before.after = block
        if after and after.is_free and after.is_mapped == block.is_mapped:
            self.remove(after)
            block.after = after.after
            block.size_bytes += after.size_bytes
            if block.after:
                block.after.before = block
        self.add(block)
        return block


class CachingAllocator:
    """The default allocator gets whole segments from the driver, and returns only empty ones."""

    def __init__(self, limit_bytes: float = math.inf) -> None:
        self.limit_bytes = limit_bytes
        self.reserved_bytes = 0
        self.peak_reserved_bytes = 0
        self.retries = 0
        """How often the cache had to be emptied."""
        self._pools: dict[tuple[Hashable, bool], Pool] = {}
        self._next_address = 0

    def allocate(self, requested_bytes: int, stream: Hashable = None) -> Block:
        """Return a block for the request, or raise OutOfMemory."""
        size_bytes = _rounded_up(requested_bytes, SMALLEST_BLOCK_BYTES)
        is_small = size_bytes <= LARGEST_SMALL_BYTES
        pool = self._pools.get((stream, is_small))
        if pool is None:
            pool = self._pools[stream, is_small] = Pool(is_small)
        block = self._best_fit(pool, size_bytes) or self._from_driver(pool, size_bytes)
        pool.remove(block)
        if self._is_worth_keeping(pool, block.size_bytes - size_bytes):
            pool.add(block.split(size_bytes))
        block.is_free = False
        return block

    def free(self, block: Block) -> None:
        """Put a block back in the cache."""
        block.is_free = True
        block.pool.merge(block)

    def empty_cache(self) -> None:
        """Give the driver all that can be given back."""
        for pool in self._pools.values():
            for _, _, block in list(pool.cached):
                self._release(block)

    def _from_driver(self, pool: Pool, size_bytes: int) -> Block:
        segment_bytes = _segment_bytes(pool, size_bytes)
        if self.reserved_bytes + segment_bytes > self.limit_bytes:
            self.retries += 1
            self.empty_cache()
        if self.reserved_bytes + segment_bytes > self.limit_bytes:
            raise OutOfMemory(self.reserved_bytes + segment_bytes)
        block = self._grow(pool, size_bytes)
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        return block

    def _best_fit(self, pool: Pool, size_bytes: int) -> Block | None:
        index = bisect_left(pool.cached, (size_bytes,))
        return pool.cached[index][2] if index < len(pool.cached) else None

    def _is_worth_keeping(self, pool: Pool, rest_bytes: int) -> bool:
        return rest_bytes > (0 if pool.is_small else LARGEST_SMALL_BYTES)

    def _grow(self, pool: Pool, size_bytes: int) -> Block:
        block = self._new_segment(pool, _segment_bytes(pool, size_bytes), is_mapped=True)
        self.reserved_bytes += block.size_bytes
        return block

    def _new_segment(self, pool: Pool, size_bytes: int, *, is_mapped: bool) -> Block:
        # The driver hands out addresses from the top down, which decides between equal blocks.
        self._next_address -= size_bytes
        block = Block(pool, self._next_address, size_bytes, is_mapped)
        pool.add(block)
        return block

    def _release(self, block: Block) -> None:
        if block.before is None and block.after is None:
            block.pool.remove(block)
            self.reserved_bytes -= block.size_bytes


class ExpandableAllocator(CachingAllocator):
    """With expandable segments, a pool is one range of addresses, whose pages come and go."""

    def _best_fit(self, pool: Pool, size_bytes: int) -> Block | None:
        best = None
        for index in range(bisect_left(pool.cached, (size_bytes,)), len(pool.cached)):
            block = pool.cached[index][2]
            if best and _expandable_bytes(block) >= _expandable_bytes(best):
                break
            best = block
        return best

    def _is_worth_keeping(self, pool: Pool, rest_bytes: int) -> bool:
        return rest_bytes > 0

    def _grow(self, pool: Pool, size_bytes: int) -> Block:
        block = self._lowest_gap(pool, size_bytes)
        if not block.is_mapped:
            block = self._map(block, size_bytes)
        while block.size_bytes < size_bytes:
            assert block.after is not None
            block = self._map(block.after, size_bytes - block.size_bytes)
        return block

    def _lowest_gap(self, pool: Pool, size_bytes: int) -> Block:
        """Return the first of the lowest free blocks, mapped or not, that add up to this size."""
        for _, unmapped in sorted(pool.unmapped.items()):
            first = unmapped.before if unmapped.before and unmapped.before.is_free else unmapped
            block: Block | None = first
            free_bytes = 0
            while block and block.is_free and free_bytes < size_bytes:
                free_bytes += block.size_bytes
                block = block.after
            if free_bytes >= size_bytes:
                return first
        return self._new_segment(pool, ADDRESS_SPACE_BYTES, is_mapped=False)

    def _map(self, block: Block, size_bytes: int) -> Block:
        """Map the pages of the block's first so many bytes, and return the merged free block."""
        pool = block.pool
        pool.remove(block)
        size_bytes = _rounded_up(size_bytes, pool.page_bytes)
        if size_bytes < block.size_bytes:
            pool.add(block.split(size_bytes))
        block.is_mapped = True
        self.reserved_bytes += block.size_bytes
        return pool.merge(block)

    def _release(self, block: Block) -> None:
        pool = block.pool
        head_bytes = -block.address % pool.page_bytes
        pages_bytes = (block.size_bytes - head_bytes) // pool.page_bytes * pool.page_bytes
        if pages_bytes <= 0:
            return
        pool.remove(block)
        if head_bytes:
            head, block = block, block.split(head_bytes)
            pool.add(head)
        if pages_bytes < block.size_bytes:
            pool.add(block.split(pages_bytes))
        block.is_mapped = False
        self.reserved_bytes -= pages_bytes
        pool.merge(block)


def new_allocator(*, expandable: bool, limit_bytes: float = math.inf) -> CachingAllocator:
    """Return an empty allocator, with or without expandable segments."""
    return (ExpandableAllocator if expandable else CachingAllocator)(limit_bytes)


def _segment_bytes(pool: Pool, size_bytes: int) -> int:
    if size_bytes < OWN_SEGMENT_FROM_BYTES:
        return pool.page_bytes
    return _rounded_up(size_bytes, OWN_SEGMENT_MULTIPLE_BYTES)


def _expandable_bytes(block: Block) -> int:
    """Return the size that a block can grow to, which counts as its size in the best fit."""
    if block.after and not block.after.is_mapped:
        return block.size_bytes + block.after.size_bytes
    return block.size_bytes


def _rounded_up(size_bytes: int, multiple: int) -> int:
    return -(-size_bytes // multiple) * multiple
