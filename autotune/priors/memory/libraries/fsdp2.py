"""Torch's `fully_shard`, as Accelerate applies it: to each layer, the embedding and the head.

The head stays gathered from forward to backward. So does a tied matrix, from the start of forward.
Gradients are reduced in the format that computes.
"""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.libraries.phases import FsdpPhases


class Fsdp2Phases(FsdpPhases):
    """A unit is gathered into one buffer and copied out of it, and its gradients the other way."""

    @cached_property
    def _layer(self) -> Column:
        # A layer's adapters belong to its unit.
        stage = self._stage
        adapters = self._layouts.compute_bytes * self._adapter_elements / stage.layers
        return stage.largest_layer_bytes + adapters

    @cached_property
    def _head(self) -> Column:
        return self._layouts.compute_bytes * self._stage.head

    @cached_property
    def _embedding(self) -> Column:
        return self._layouts.compute_bytes * self._stage.embedding

    @cached_property
    def _kept_embedding(self) -> Column:
        """What stays gathered of the embedding while the layers run."""
        return when(self._stage.tied | (self._layouts.zero < 3), self._embedding)

    @cached_property
    def _at_the_end_of_forward(self) -> Column:
        own_head = when(~self._stage.tied, self._head)
        return self._kept_embedding + self._layers(0) + own_head

    @cached_property
    def _last_gather(self) -> Column:
        """The buffer of the last unit that forward gathers, which lasts until forward ends."""
        return np.where(self._stage.tied, self._layer, self._head)

    @cached_property
    def _prefetched(self) -> Column:
        """The buffer of the layer that backward will need next."""
        return when(self._layouts.zero == 3, self._layer)

    def all(self) -> list[Tally]:
        return [*super().all(), *self._copies_out_of_gathers()]

    def _copies_out_of_gathers(self) -> list[Tally]:
        """Return the moments at which a unit and its buffer lie beside the buffer before them."""
        held, kept = self._held, self._kept_embedding
        # The embedding's buffer is still there while the first layer is copied out.
        first_layer = kept + self._embedding + 2 * self._layer
        last_layer = kept + self._layers(1) + 2 * self._layer
        head = self._at_the_end_of_forward + when(~self._stage.tied, self._head) + self._layer
        moments = (
            Tally(gathered=np.maximum(first_layer, 2 * self._embedding)),
            Tally(gathered=last_layer, activations=held.on_device - held.one_layer),
            Tally(gathered=head, activations=held.at_head),
        )
        return [moment + {"gradients": self._earlier} for moment in moments]

    def _in_loss(self) -> Tally:
        return Tally(gradients=self._earlier, gathered=self._at_the_end_of_forward)

    def _in_head_forward(self) -> Tally:
        return self._in_loss() + {"gathered": self._last_gather}

    def _in_head_backward(self) -> Tally:
        return self._in_loss() + {"gathered": self._prefetched}

    def _in_head_reduction(self) -> Tally:
        stage = self._stage
        reducing = Tally(
            gradients=self._earlier,
            gathered=self._kept_embedding + self._layers(0) + self._prefetched,
            buffers=self._reduction_of(stage.head),
        )
        return reducing.when(~stage.tied)

    def _reduction_of(self, elements: Column) -> Column:
        """Return what a unit's reduction holds beside the stored gradients."""
        gradient = self._gradient_of(elements)
        # Under `no_sync`, the new gradient has been added to the whole one that is stored.
        own = when(~(self._defers & self._has_earlier), gradient)
        copies = gradient + gradient / self._layouts.shards + self._gloo_copy_of(gradient)
        return own + when(self._reduces, copies)

    def _in_last_layer(self) -> Tally:
        stage = self._stage
        # A tied matrix's gradient waits. An untied head's buffer lasts until the next reduction.
        has_head_buffer = stage.tied | self._reduces
        not_reached = stage.parameters.whole - when(~stage.tied, stage.head)
        return Tally(
            gradients=self._gradients_before(not_reached),
            gathered=self._kept_embedding + self._layers(1) + self._prefetched,
            buffers=when(has_head_buffer, self._gradient_of(stage.head)),
        )

    def _in_first_layer(self) -> Tally:
        stage = self._stage
        previous = when(self._reduces, self._gradient_of(stage.largest_layer))
        return Tally(
            gradients=self._gradients_before(stage.embedding + stage.largest_layer),
            gathered=self._embedding + self._layer,
            buffers=previous + when(stage.tied, self._gradient_of(stage.head)),
        )

    def _layer_reduction_bytes(self) -> Column:
        # The layer's weights, and the buffer of the reduction before, are freed before it copies.
        gradient = self._gradient_of(self._stage.largest_layer)
        return when(~(self._defers & self._has_earlier), gradient)

    def _in_embedding(self) -> list[Tally]:
        stage = self._stage
        stored = Tally(gradients=self._gradients_before(stage.embedding))
        previous = when(self._reduces, self._gradient_of(stage.largest_layer))
        # A tied matrix has a gradient from each end, and then their sum.
        building = np.where(stage.tied, 3, 1) * self._gradient_of(stage.embedding)
        return [
            stored + Tally(gathered=self._embedding, buffers=previous + building),
            stored + {"buffers": self._reduction_of(stage.embedding)},
        ]
