"""The phases of a micro-batch when a model runs on one device with no wrapper, or under DDP.

Autograd makes each gradient as backward reaches it. Autocast copies a matrix to 16 bits when it is
first used, and frees the copy once both the forward pass and that matrix's backward are over.
"""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.micro_batch import MicroBatchPhases
from autotune.workload.shard import FP32_BYTES
from autotune.workload.stack import Layer


class AutogradPhases(MicroBatchPhases):
    """Nothing is gathered or reduced here, so copies and gradients last only as long as needed."""

    def loss(self) -> Tally:
        """Return what is held at the fuller of the loss's forward pass and its backward."""
        backward = super().loss()
        copies = self._all_copies + self._head_copy
        forward = Tally(backward, logits=self._forward_logits, gathered=copies)
        is_fuller = forward.total > backward.total
        return forward.when(is_fuller) + backward.when(~is_fuller)

    def reduction_of_head(self) -> Tally:
        """Return what is held while the head's gradient is widened to its weight's dtype."""
        widening = self._new_gradient(self._stage.head) + self._head_copy
        return Tally(self._at_head, gathered=self._saved_copies, buffers=widening)

    def backward_of_last_layer(self) -> Tally:
        """Return what is held as backward enters the layers, with all activations still there."""
        stage, held = self._stage, self._held
        is_new = stage.tied | ~self._buffers.accumulates
        return Tally(
            gradients=self._buffers.earlier + when(is_new, self._new_gradient(stage.head)),
            activations=held.on_device + held.in_first_backward + self._inputs,
            gathered=np.maximum(self._saved_copies, self._layer_copy),
            buffers=self._new_gradient(stage.largest_matrix) + self._unpacked_matrix,
        )

    def backward_of_first_layer(self) -> Tally:
        """Return what is held as backward enters the first layer, whose gradients are to come."""
        stage, held, accumulates = self._stage, self._held, self._buffers.accumulates
        to_come = self._new_gradient(stage.largest_layer + stage.outside_layers - stage.head)
        waiting = when(stage.tied & accumulates, self._new_gradient(stage.head))
        return Tally(
            gradients=self._state.gradients - when(~accumulates, to_come),
            activations=held.one_layer + held.in_backward + self._inputs,
            gathered=self._layer_copy,
            buffers=self._new_gradient(stage.largest_matrix) + self._unpacked_matrix + waiting,
        )

    def backward_of_embedding(self) -> Tally:
        """Return what is held while the embedding's gradient is added to what it has already."""
        # A tied matrix has the head's gradient, the embedding's and their sum.
        extra_copies = when(self._buffers.accumulates, 1) + when(self._stage.tied, 2)
        building = extra_copies * self._new_gradient(self._stage.embedding)
        return Tally(gradients=self._state.gradients, buffers=building)

    def reduction_of_embedding(self) -> Tally:
        """Return what is held once backward is over."""
        return Tally(gradients=self._state.gradients)

    @cached_property
    def _at_head(self) -> Tally:
        return Tally(
            gradients=self._buffers.earlier,
            activations=self._held.at_head + self._activations.final_norm,
            gathered=self._saved_copies + self._head_copy,
        )

    @cached_property
    def _inputs(self) -> Column:
        """What feeds the layers and outlasts them, such as a batch of images."""
        layouts = self._layouts
        measured = layouts.problem.workload.stack.embedding.measured_bytes
        return layouts.tokens * measured.of(layouts.shard) if measured else 0.0

    def _new_gradient(self, elements: Column) -> Column:
        # Adapters are too small to count.
        return 0.0 if self._layouts.frozen else elements * self._state.bytes_per_gradient

    @cached_property
    def _copy_bytes(self) -> Column:
        """What autocast's copy takes for one element of a trained matrix."""
        layouts = self._layouts
        is_mixed = layouts.has_master_weights & (layouts.compute_bytes < FP32_BYTES)
        return when(is_mixed, layouts.compute_bytes)

    @cached_property
    def _head_copy(self) -> Column:
        is_fp32 = not self._layouts.frozen or self._layouts.problem.kbit_upcast
        return self._copy_bytes * self._stage.head if is_fp32 else 0.0

    @cached_property
    def _all_copies(self) -> Column:
        """The copies of all the layers' matrices, which autocast keeps during the forward pass."""
        stage = self._stage
        elements = stage.trained.dense if self._layouts.frozen else stage.total(_cast_elements)
        return self._copy_bytes * elements

    @cached_property
    def _saved_copies(self) -> Column:
        """Those that backward needs. A recomputed layer makes its own again."""
        return self._layouts.by_recompute(none=self._all_copies, full=0.0)

    @cached_property
    def _layer_copy(self) -> Column:
        if self._layouts.frozen:
            return 0.0
        return self._copy_bytes * self._stage.largest(_cast_elements)


def _cast_elements(layer: Layer) -> int:
    return layer.cast_parameters if layer.is_trained else 0
