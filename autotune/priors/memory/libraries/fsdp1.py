"""Torch's `FullyShardedDataParallel`, with one unit for each layer and backward prefetch.

The root unit has the embedding and the head. It stays gathered from the start of forward to the end
of backward, and its gradient is reduced last.
"""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.libraries.phases import FsdpPhases


class Fsdp1Phases(FsdpPhases):
    """A unit is one flat parameter, so autograd joins its weights' gradients into a second copy."""

    @cached_property
    def _root(self) -> Column:
        return self._layouts.compute_bytes * self._stage.outside_layers

    @cached_property
    def _keeps_layers(self) -> Column:
        """Whether backward frees no layer, as with `SHARD_GRAD_OP` under `no_sync`."""
        return (self._layouts.zero < 3) & ~self._reduces

    def _in_loss(self) -> Tally:
        # The root's backward begins with the loss, and prefetches the last layer.
        return Tally(gradients=self._earlier, gathered=self._root + self._layers(1))

    def _in_head_forward(self) -> Tally:
        return Tally(gradients=self._earlier, gathered=self._root + self._layers(0))

    def _in_head_backward(self) -> Tally:
        return self._in_loss()

    def _in_last_layer(self) -> Tally:
        return Tally(
            gradients=self._earlier,
            gathered=self._root + self._layers(2),
            buffers=self._gradient_of(self._stage.head),
        )

    def _in_first_layer(self) -> Tally:
        return Tally(
            gradients=self._gradients_before(
                self._stage.outside_layers + self._stage.largest_layer
            ),
            gathered=self._root + np.where(self._keeps_layers, self._all_layers, self._layer),
            buffers=self._gradient_of(self._stage.head),
            activations=self._retained_inputs,
        )

    @cached_property
    def _retained_inputs(self) -> Column:
        """The inputs of the layers that backward has left, with their gradients.

        A frozen unit hooks its input, to learn when it can free its weights. Under reentrant
        checkpointing that input is a leaf, which the hook keeps alive until backward is over.
        """
        layouts, held = self._layouts, self._held
        if not (layouts.frozen and layouts.problem.framework.reentrant_recompute):
            return 0.0
        inputs = held.one_micro_batch - held.one_layer
        return when(layouts.recipes.have("recompute", "full"), 2 * inputs)

    def _layer_reduction_bytes(self) -> Column:
        return 2 * self._gradient_of(self._stage.largest_layer)

    def _in_embedding(self) -> list[Tally]:
        # A tied matrix has a gradient from each end, and then their sum.
        copies = np.where(self._stage.tied, 3, 2)
        building = Tally(
            gradients=self._gradients_before(self._stage.outside_layers),
            gathered=self._root + when(self._keeps_layers, self._all_layers),
            buffers=copies * self._gradient_of(self._stage.outside_layers),
        )
        return [building]
