"""The buffers that libraries take from torch's allocator once, and keep for the whole run."""

from functools import reduce

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.activations import StageActivations
from autotune.priors.memory.low_precision import quantised_weights_bytes
from autotune.priors.stages import Stage
from autotune.schema.cluster import Cluster
from autotune.schema.units import MIB
from autotune.workload.blocks.experts import EXPERTS_PATH, Experts
from autotune.workload.matrices import fused
from autotune.workload.stack import Layer

# A workspace of cuBLAS from Hopper on, and before it in torch and in Transformer Engine.
WORKSPACE_BYTES = 32 * MIB
OLDER_TORCH_WORKSPACE_BYTES = 8 * MIB
OLDER_ENGINE_WORKSPACE_BYTES = 4 * MIB
# Torch has one for the thread that runs forward, and one for autograd's.
TORCH_WORKSPACES = 2
# Transformer Engine has one for each stream of a grouped matmul, and of one that overlaps tp.
GROUPED_MATMUL_STREAMS = 4
OVERLAP_STREAMS = 3


def library_buffers(held: StageActivations) -> Tally:
    """Return what the libraries hold on a stage for the whole step, by category."""
    stage = held.stage
    if stage.layouts.on_cpu:
        return Tally()
    buffers = cublas_bytes(stage) + _shared_buffer_bytes(stage) + _placeholder_bytes(stage)
    return Tally(weights=quantised_weights_bytes(stage), buffers=buffers + _graph_bytes(held))


def _is_hopper_or_later(cluster: Cluster) -> bool:
    # Ada has FP8 as well, and is taken for Hopper at a cost of 48 MiB.
    return "fp8" in cluster.formats


def cublas_bytes(stage: Stage) -> Column:
    """Return the size of the matmuls' workspaces."""
    layouts, is_recent = stage.layouts, _is_hopper_or_later(stage.cluster)
    in_torch = TORCH_WORKSPACES * (WORKSPACE_BYTES if is_recent else OLDER_TORCH_WORKSPACE_BYTES)
    if layouts.problem.framework.layer_library != "transformer_engine":
        return in_torch
    count = 1 + when(layouts.recipes.have("tp_overlap", True), OVERLAP_STREAMS)
    if layouts.problem.model.experts:
        count = count + when(
            layouts.recipes.have("expert_kernel", "grouped"), GROUPED_MATMUL_STREAMS
        )
    return in_torch + count * (WORKSPACE_BYTES if is_recent else OLDER_ENGINE_WORKSPACE_BYTES)


def _shared_buffer_bytes(stage: Stage) -> Column:
    """Return the size of Megatron's one scratch buffer, which grows to its largest use."""
    layouts, shard = stage.layouts, stage.layouts.shard
    library, model = layouts.problem.framework.layer_library, layouts.problem.model
    if library == "torch":
        return 0.0

    def gathered_for_experts(layer: Layer) -> Column:
        experts = (block for block in layer.blocks if isinstance(block, Experts))
        return sum(block.gathered_width(shard) for block in experts)

    # Megatron's own matmuls, of which the head is always one, gather their input into it.
    gathers_inputs = (layouts.sequence_shards > 1) & (stage.last | (library == "megatron"))
    widths = [when(gathers_inputs, model.hidden), stage.largest(gathered_for_experts)]
    if library == "megatron":
        widths.append(when(shard.math_attention, model.heads / layouts.tp * shard.seq_len))
    return layouts.tokens * reduce(np.maximum, widths) * layouts.compute_bytes


def _placeholder_bytes(stage: Stage) -> Column:
    """Return the size of what Transformer Engine hands to autograd in place of gradients.

    A matmul that adds its weight's gradient to a flat buffer must still return one. So it keeps an
    empty tensor for each shape of weight.
    """
    layouts = stage.layouts
    if layouts.problem.framework.layer_library != "transformer_engine":
        return 0.0

    def one_of_each_shape(layer: Layer) -> Column:
        dense = {path: matrix for path, matrix in layer.matrices.items() if path != EXPERTS_PATH}
        return sum(matrix.elements for matrix in fused(dense)) / layouts.tp

    elements = stage.largest(one_of_each_shape) + when(stage.last, stage.head)
    return when(layouts.accumulates_in_flat_buffer, elements * layouts.compute_bytes)


def _graph_bytes(held: StageActivations) -> Column:
    """Return what the layers' CUDA graphs add. It follows from their design, and is not measured.

    Each layer has a graph for each micro-batch in flight, which copies its input to a fixed
    address. The graphs' pool also keeps what a backward pass needs, and lends it to nothing else.
    """
    stage = held.stage
    has_graphs = stage.layouts.recipes.have("cuda_graphs", True)
    if not np.any(has_graphs):
        return 0.0
    inputs = stage.layers * stage.in_flight * held.activations.between_stages
    return when(has_graphs, inputs + held.in_backward)
