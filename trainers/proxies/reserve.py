"""This module replays requests through the caching allocator, to see what it reserves for them."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from autotune.schema.readings import Reserve

from .caching_allocator import Block, CachingAllocator, OutOfMemory, new_allocator

MOST_TIGHT_REPLAYS = 6


class Request(NamedTuple):
    """A request allocates the block with this number, or frees it if the size is 0."""

    number: int
    size_bytes: int = 0
    stream: Hashable = None


def reserve_of(requests: Sequence[Request], *, expandable: bool) -> Reserve:
    """Return what the allocator holds beyond the peak of the live tensors."""
    live_bytes = peak_live_bytes(requests)
    roomy = new_allocator(expandable=expandable)
    replay(requests, roomy)
    limit_bytes = _limit_that_suffices(requests, live_bytes, expandable=expandable)
    return Reserve(
        most_bytes=roomy.peak_reserved_bytes - live_bytes,
        least_bytes=min(limit_bytes, roomy.peak_reserved_bytes) - live_bytes,
    )


def _limit_that_suffices(requests: Sequence[Request], limit_bytes: int, *, expandable: bool) -> int:
    """Raise the limit by what each request lacks, until a whole replay fits under it.

    One replay is not enough: a higher limit keeps more segments for small tensors to settle in.
    """
    for _ in range(MOST_TIGHT_REPLAYS):
        allocator = new_allocator(expandable=expandable, limit_bytes=limit_bytes)
        replay(requests, allocator, raises_limit=True)
        if allocator.limit_bytes == limit_bytes:
            break
        limit_bytes = int(allocator.limit_bytes)
    return limit_bytes


def replay(
    requests: Sequence[Request], allocator: CachingAllocator, *, raises_limit: bool = False
) -> None:
    """Make the requests. One that does not fit raises OutOfMemory, or else the limit."""
    blocks: dict[int, Block] = {}
    for number, size_bytes, stream in requests:
        if not size_bytes:
            allocator.free(blocks.pop(number))
            continue
        try:
            blocks[number] = allocator.allocate(size_bytes, stream)
        except OutOfMemory as error:
            if not raises_limit:
                raise
            allocator.limit_bytes = error.wanted_bytes
            blocks[number] = allocator.allocate(size_bytes, stream)


def peak_live_bytes(requests: Sequence[Request]) -> int:
    """Return the most that is requested at once."""
    sizes_bytes: dict[int, int] = {}
    live_bytes = peak_bytes = 0
    for number, size_bytes, _ in requests:
        if size_bytes:
            sizes_bytes[number] = size_bytes
            live_bytes += size_bytes
            peak_bytes = max(peak_bytes, live_bytes)
        else:
            live_bytes -= sizes_bytes.pop(number)
    return peak_bytes
