"""Find the last of some rising sizes that fits, with few estimates.

Peak memory is nearly linear in a length or a micro-batch. So a line through two estimates points at
the answer, and only a bend, such as where another recipe takes over, costs a few more.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Sequence

MOST_INTERPOLATIONS = 8  # After so many, bisection bounds the effort.
MOST_GROWTH = 64
NO_LOAD_SHRINK = 4
STRIDE_GROWTH = 4


def last_within_capacity(
    sizes: Sequence[int], load_at: Callable[[int], float], start: int
) -> int | None:
    """Return the last size whose load is at most 1, or None. The search begins near `start`.

    A load is the memory that is needed as a share of what there is, or infinite if that is unknown.
    """
    fitting, failing = -1, len(sizes)
    points: list[tuple[int, float]] = []
    target: float = start
    while failing - fitting > 1:
        index = min(max(bisect_right(sizes, target) - 1, fitting + 1), failing - 1)
        load = load_at(sizes[index])
        if load <= 1:
            fitting = index
        else:
            failing = index
        points.append((sizes[index], load))
        target = _size_at_capacity(points)
        is_bracketed = fitting >= 0 and failing < len(sizes)
        if is_bracketed:
            is_inside = sizes[fitting] <= target <= sizes[failing]
            if not is_inside or len(points) > MOST_INTERPOLATIONS:
                target = math.sqrt(sizes[fitting] * sizes[failing])
    return sizes[fitting] if fitting >= 0 else None


def last_that_fits(sizes: Sequence[int], fits: Callable[[int], bool], guess: int) -> int | None:
    """Return the last size that fits, or None. A right guess costs two calls of `fits`."""
    fitting, failing = -1, len(sizes)
    index, stride = bisect_right(sizes, guess) - 1, 1
    while failing - fitting > 1:
        index = min(max(index, fitting + 1), failing - 1)
        if fits(sizes[index]):
            fitting, index = index, index + stride
        else:
            failing, index = index, index - stride
        stride *= STRIDE_GROWTH
        if fitting >= 0 and failing < len(sizes):
            index = (fitting + failing) // 2
    return sizes[fitting] if fitting >= 0 else None


def thinned(sizes: Sequence[int], first: int, ratio: float) -> list[int]:
    """Return the sizes from `first` on that are at least this ratio apart, and the last."""
    kept = [first]
    for size in sizes:
        if size >= ratio * kept[-1] or size == sizes[-1] > kept[-1]:
            kept.append(size)
    return kept


def _size_at_capacity(points: Sequence[tuple[int, float]]) -> float:
    """Return the size at which the line through the last two loads reaches 1."""
    size, load = points[-1]
    if math.isinf(load):
        return size / NO_LOAD_SHRINK
    if len(points) > 1:
        earlier_size, earlier_load = points[-2]
        slope = (load - earlier_load) / (size - earlier_size)
        if 0 < slope < math.inf:
            return min(size + (1 - load) / slope, MOST_GROWTH * size)
    # With no line to follow, this moves at least twofold, so that a flat stretch is soon left.
    return size * (max(2, 1 / load) if load <= 1 else min(0.5, 1 / load))
