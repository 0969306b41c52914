"""ZeRO++ sends blocks of integers, each with one scale. These are its sizes in DeepSpeed 0.20.

The paper is "ZeRO++: Extremely Efficient Collective Communication for Giant Model Training" (Wang
et al., arXiv 2306.10209). It calls the gather of weights qwZ, and the exchange of gradients qgZ.
"""

import math
from functools import cache

WEIGHT_BITS = 8
GRADIENT_BITS = 4
SCALE_BYTES = 4
LARGEST_WEIGHT_BLOCK = 8000
WEIGHT_BLOCK_MULTIPLE = 8


@cache
def weight_block(shard_elements: int) -> int:
    """Return the size of the blocks in a rank's shard of a matrix: the largest that divides it.

    DeepSpeed refuses a shard that is no multiple of 8. Here its last block is padded.
    """
    step = WEIGHT_BLOCK_MULTIPLE
    padded = step * math.ceil(shard_elements / step)
    return next(size for size in range(LARGEST_WEIGHT_BLOCK, 0, -step) if padded % size == 0)


def gradient_block(rows: int, columns: int, ranks: int) -> int | None:
    """Return the size of the blocks in a matrix's gradient, or None if it is sent unquantised.

    A block is as long as the shorter side, and no longer than a rank's shard. It is even, since two
    values share a byte.
    """
    if rows * columns % (2 * ranks):
        return None
    size = rows * columns // max(rows, columns, ranks)
    return size + size % 2


def bytes_per_value(bits: int, block: int) -> float:
    """Return what one value takes on the wire, with its share of the block's scale."""
    return bits / 8 + SCALE_BYTES / block
