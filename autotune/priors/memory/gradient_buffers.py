"""The buffers that one micro-batch's new gradients pass through on the way to their place."""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.memory.state import State
from autotune.priors.stages import Stage
from autotune.workload.shard import FP32_BYTES


class GradientBuffers:
    """Sizes in bytes, in a step's last micro-batch or in the one before it."""

    def __init__(self, stage: Stage, state: State, *, is_last: bool) -> None:
        self._stage = stage
        self._state = state
        self._layouts = layouts = stage.layouts
        self._scatters = layouts.sharding.reduces_each_micro_batch
        # Replicas put their reduction off until the last micro-batch.
        self._reduces = self._scatters | is_last
        self._shards = np.where(self._scatters, layouts.shards, 1)
        has_earlier = layouts.micro_batches > (1 if is_last else 2)
        # Whether the stored gradients are there already.
        self.accumulates = has_earlier | ~state.frees_gradients
        # Adapters are too small to count.
        self._embedding_elements = 0.0 if layouts.frozen else stage.embedding
        self._layer_elements = 0.0 if layouts.frozen else stage.largest_layer

    @cached_property
    def _copy_bytes(self) -> Column:
        """What the copy that is reduced takes for one element."""
        layouts = self._layouts
        copies = layouts.sharding.copies_trained_weights | (self._scatters & (self._shards > 1))
        return when(copies, layouts.grad_bytes)

    @cached_property
    def earlier(self) -> Column:
        """The stored gradients that are there as the micro-batch begins."""
        return when(self.accumulates, self._state.gradients)

    @cached_property
    def embedding(self) -> Column:
        """The new gradient of the embedding or the head."""
        return self._layouts.compute_bytes * self._embedding_elements

    @cached_property
    def embedding_stored(self) -> Column:
        """What that gradient adds to the stored ones."""
        shard_bytes = self._state.bytes_per_gradient * self._embedding_elements / self._shards
        return when(~self.accumulates, np.minimum(self._state.gradients, shard_bytes))

    @cached_property
    def embedding_reduction(self) -> Column:
        """What is held while that gradient is reduced, or else added up."""
        layouts = self._layouts
        # A reduction takes a copy, and a buffer for this rank's share of the sum.
        reducing = self._copy_bytes * (1 + 1 / self._shards)
        # A reduce-scatter also holds on to the gradient itself, and gloo's makes one more copy.
        scattering = layouts.compute_bytes + (FP32_BYTES if layouts.on_cpu else 0)
        # Without a reduction, the gradient is only widened to be added up.
        adding = layouts.compute_bytes + when(~self.accumulates, self._copy_bytes)
        element_bytes = np.where(self._reduces, reducing + when(self._scatters, scattering), adding)
        return self._embedding_elements * element_bytes

    @cached_property
    def layer(self) -> Column:
        """The new gradients of one whole layer."""
        return self._layouts.compute_bytes * self._layer_elements

    @cached_property
    def layer_reduction(self) -> Column:
        """The copy of a layer's gradients that is reduced. It lasts until the next one is made."""
        return when(self._reduces, self._copy_bytes * self._layer_elements)

    @cached_property
    def layer_stored(self) -> Column:
        """What one layer's gradients add to the stored ones."""
        shard_bytes = self._state.bytes_per_gradient * self._layer_elements / self._shards
        return when(~self.accumulates, shard_bytes)

    @cached_property
    def in_a_layer(self) -> Column:
        """All that a layer's backward holds for its weights' gradients."""
        layouts = self._layouts
        size_bytes = self.layer_reduction + when(
            layouts.steps_in_backward, self._state.matrix_scratch
        )
        if layouts.frozen:
            return size_bytes
        elements = layouts.sharding.layer_gradient_elements(self._stage, self.accumulates)
        return size_bytes + layouts.compute_bytes * elements
