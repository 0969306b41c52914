"""What a plug-in's technique saves for backward, beyond what the plain matmuls do."""

from autotune.priors.columns import Column
from autotune.priors.techniques import changed_matrices
from autotune.schema.plugin import Description
from autotune.workload.blocks.block import Block
from autotune.workload.kernels import Matmuls
from autotune.workload.matrices import fused
from autotune.workload.shard import Shard


def saved_by_technique(technique: Description, block: Block, shard: Shard) -> Column:
    """Return the bytes that it adds to a block, for each of a micro-batch's tokens."""
    cost, size_bytes = technique.cost, 0.0
    for kernel in block.kernels(shard):
        if not isinstance(kernel, Matmuls):
            continue
        # Matrices that are fused read one input, which so counts once.
        for matrix in fused(changed_matrices(technique, kernel)):
            inputs, outputs = matrix.sides(kernel.tp)
            of_weights = outputs * cost.saved_bytes_per_weight
            of_inputs = kernel.tokens * cost.saved_bytes_per_input
            size_bytes = size_bytes + inputs * (of_weights + of_inputs)
    return size_bytes / shard.tokens
