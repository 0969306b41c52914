"""How the built-in trainer deals a model's layers out to a pipeline's chunks. Chunk i lies on stage i mod pp."""

from functools import lru_cache
from itertools import accumulate, pairwise

from autotune.schema.model import Model


@lru_cache(maxsize=4096)
def chunk_layers(model: Model, seq_len: int, chunks: int) -> tuple[range, ...]:
    """The slowest chunk is made as quick as it can be.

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
