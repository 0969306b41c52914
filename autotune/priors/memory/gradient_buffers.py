"""The buffers that one micro-batch's new gradients pass through on the way to their place."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.memory.state import State
from autotune.priors.stages import Stage
from autotune.workload.shard import FP32_BYTES


class EndGradient(NamedTuple):
    """The gradient of the embedding's or the head's matrix, in bytes."""

    new: Column
    """Its size as backward makes it."""
    stored: Column
    """What it adds to the stored gradients."""
    reduction: Column
    """What is held while it is reduced, or else added up."""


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
    def embedding(self) -> EndGradient:
        """The embedding's gradient."""
        return self._of_an_end(self._stage.embedding)

    @cached_property
    def head(self) -> EndGradient:
        """The head's gradient."""
        stack = self._layouts.problem.workload.stack
        is_alike = stack.head.active_weights == stack.embedding.vocab * stack.embedding.hidden
        return self.embedding if is_alike else self._of_an_end(self._stage.head)

    def _of_an_end(self, elements: Column) -> EndGradient:
        if self._layouts.frozen:
            return EndGradient(0.0, 0.0, 0.0)
        shard_bytes = self._state.bytes_per_gradient * elements / self._shards
        return EndGradient(
            new=self._layouts.compute_bytes * elements,
            stored=when(~self.accumulates, np.minimum(self._state.gradients, shard_bytes)),
            reduction=self._reduction_bytes * elements,
        )

    @cached_property
    def _reduction_bytes(self) -> Column:
        """What one element of an end's gradient takes while it is reduced, or else added up."""
        layouts = self._layouts
        # A reduction takes a copy, and a buffer for this rank's share of the sum.
        reducing = self._copy_bytes * (1 + 1 / self._shards)
        # A reduce-scatter also holds on to the gradient itself, and gloo's makes one more copy.
        passing = np.maximum(FP32_BYTES if layouts.on_cpu else 0, layouts.sharding.quantising_bytes)
        scattering = layouts.compute_bytes + passing
        # Without a reduction, the gradient is only widened to be added up.
        adding = layouts.compute_bytes + when(~self.accumulates, self._copy_bytes)
        return np.where(self._reduces, reducing + when(self._scatters, scattering), adding)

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
