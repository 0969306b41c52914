"""How a model's layers are dealt out to a pipeline's chunks. Chunk i lies on stage i mod pp."""

from functools import lru_cache
from itertools import accumulate, pairwise

from autotune.schema.model import Model


@lru_cache(maxsize=4096)
def chunk_layers(model: Model, seq_len: int, chunks: int) -> tuple[range, ...]:
    """In the built-in trainer, where the slowest chunk is made as quick as it can be.

    The last has the head, which counts for its FLOPs. The first has the embedding and the most micro-batches in
    flight, so it takes no layer that is left over. Either may have no layer at all.
    """
    if chunks == 1:
        return (range(model.layers),)
    head_flops = 6 * model.embedding_parameters
    head_in_layers = head_flops * model.layers / (model.flops_per_token(seq_len) - head_flops)

    def slowest(last: int) -> float:
        return max(last + head_in_layers, -(-(model.layers - last) // (chunks - 1)))

    most_in_last = min(model.layers // chunks, model.layers - (chunks - 2))
    last = min(range(most_in_last, -1, -1), key=slowest)
    each, left_over = divmod(model.layers - last, chunks - 1)
    counts = [each, *(each + (index < left_over) for index in range(chunks - 2)), last]
    return tuple(range(*bounds) for bounds in pairwise([0, *accumulate(counts)]))


def block_layers(layers: int, chunks: int) -> list[range]:
    """As other frameworks deal them: the embedding and the head count as a layer each, and the first take the rest."""
    each, left_over = divmod(layers + 2, chunks)
    ends = [
        min(layers, (index + 1) * each + min(index + 1, left_over) - 1) for index in range(chunks)
    ]
    return [range(*bounds) for bounds in pairwise([0, *ends])]
