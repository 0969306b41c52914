"""Deal a stack's layers out to a pipeline's chunks. Chunk i lies on stage i mod pp.

The trainer, the exports and the prior all ask here, so they agree on what a stage holds.
"""

import math
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Literal

from autotune.workload.passes import FULL_TRAINING
from autotune.workload.stack import Stack

StageSplit = Literal["even", "layers", "blocks", "weights", "flops"]
"""The ways to split layers into stages. `Framework.stage_split` describes each."""


@lru_cache(maxsize=4096)
def partition(stack: Stack, chunks: int, split: StageSplit, seq_len: int) -> tuple[range, ...]:
    """Return the numbers of the layers in each chunk. The first and the last may have none."""
    layers = len(stack.layers)
    if chunks == 1:
        sizes = [layers]
    elif split == "flops":
        sizes = _sizes_by_flops(stack, chunks, seq_len)
    elif split == "weights":
        sizes = _sizes_by_weights(stack, chunks)
    elif split == "blocks":
        sizes = _sizes_with_ends_as_layers(layers, chunks)
    else:
        sizes = even_sizes(layers, chunks)
    return chunks_of_sizes(sizes)


def even_sizes(layers: int, chunks: int) -> list[int]:
    """Return equal chunks, or failing that, count the embedding and the head as a layer each."""
    if layers % chunks:
        return _sizes_with_ends_as_layers(layers, chunks)
    return [layers // chunks] * chunks


def chunks_of_sizes(sizes: Iterable[int]) -> tuple[range, ...]:
    """Return the numbers of the layers in consecutive chunks of these sizes."""
    return tuple(range(start, end) for start, end in pairwise([0, *accumulate(sizes)]))


def _sizes_with_ends_as_layers(layers: int, chunks: int) -> list[int]:
    """Count the embedding and the head as a layer each, and give the first chunks what is left."""
    size, left_over = divmod(layers + 2, chunks)
    sizes = [size + 1] * left_over + [size] * (chunks - left_over)
    sizes[0] -= 1
    sizes[-1] -= 1
    return sizes


def _sizes_by_weights(stack: Stack, chunks: int) -> list[int]:
    """Let each chunk take layers until it is over its share of the weights, the head's included."""
    layers, head_weights = len(stack.layers), stack.head_weights
    head_in_layers = head_weights * layers / (stack.active_weights - head_weights)
    starts = [
        min(layers, max(chunk, math.floor(chunk * (layers + head_in_layers) / chunks) + 1))
        for chunk in range(1, chunks)
    ]
    return [end - start for start, end in pairwise([0, *starts, layers])]


def _sizes_by_flops(stack: Stack, chunks: int, seq_len: int) -> list[int]:
    """Make the slowest chunk as quick as it can be, with the head counted in mean layers.

    The first chunk has the most micro-batches in flight, so it takes no layer that is left over.
    """
    layers, head_flops = len(stack.layers), 6 * stack.head_weights
    layer_flops = FULL_TRAINING.flops_per_token(stack, seq_len) - head_flops
    head_in_layers = head_flops * layers / layer_flops

    def slowest_chunk(last_size: int) -> float:
        return max(last_size + head_in_layers, math.ceil((layers - last_size) / (chunks - 1)))

    most_in_last = min(layers // chunks, layers - (chunks - 2))
    last_size = min(range(most_in_last, -1, -1), key=slowest_chunk)
    size, left_over = divmod(layers - last_size, chunks - 1)
    middle = [size + 1] * left_over + [size] * (chunks - 2 - left_over)
    return [size, *middle, last_size]
