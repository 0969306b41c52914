"""The copy of the weights that computes: gathered from shards, cast from fp32, or both."""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.memory.state import State
from autotune.priors.stages import Stage


class GatheredWeights:
    """The sizes of that copy in bytes. It is whole, or under ZeRO-3 a window of a few layers."""

    def __init__(self, stage: Stage, state: State) -> None:
        self._stage = stage
        self._state = state
        self._sharding = stage.layouts.sharding

    @cached_property
    def embedding(self) -> Column:
        """The copy of the embedding."""
        return self._sharding.embedding_copy_bytes(self._stage)

    @cached_property
    def head(self) -> Column:
        """The copy of the head."""
        return self._sharding.head_copy_bytes(self._stage)

    @cached_property
    def embedding_in_layers(self) -> Column:
        """What stays of the embedding's copy while the layers run."""
        return self._sharding.embedding_copy_in_layers_bytes(self._stage)

    @cached_property
    def one_layer(self) -> Column:
        """One layer of the window, or 0 if the copy is whole."""
        has_window = self._sharding.copies_every_weight & self._sharding.gathers_each_pass
        return when(has_window, self._stage.largest_layer_bytes)

    @cached_property
    def whole(self) -> Column:
        """The copy of all the stage's weights."""
        stage = self._stage
        weights_bytes = stage.bytes_per_weight * stage.parameters.whole
        return when(self._sharding.copies_every_weight, weights_bytes)

    @cached_property
    def adapters(self) -> Column:
        """The copy of the adapters, where nothing else is copied."""
        return self._sharding.adapter_copy_bytes(self._stage)

    def at_head(self) -> Column:
        """Return the size while the head runs, and the last layer is being fetched."""
        return self._with_window(1, np.maximum(self.head, self.embedding_in_layers))

    def in_layers(self, window: int) -> Column:
        """Return the size while a layer runs, with so many layers gathered."""
        return self._with_window(window, self.embedding_in_layers)

    def _with_window(self, window: int, embedding_bytes: Column) -> Column:
        stage = self._stage
        resident = np.where(self._sharding.gathers_each_pass, embedding_bytes, self.whole)
        size_bytes = resident + self.adapters + window * self.one_layer
        if not np.any(stage.layouts.second_shards):
            return size_bytes
        # A layer that has been gathered has given up its second copy.
        gathered_share = window * stage.largest_layer / np.maximum(1, stage.parameters.whole)
        return size_bytes + np.maximum(0, 1 - gathered_share) * self._state.passing_second_copy
