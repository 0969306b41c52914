"""The phases in which memory can peak when each gradient goes to the host as soon as it is ready.

No gradient stays on the device, and streamed weights are there for two units at a time.
"""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.activations import StageActivations
from autotune.workload.shard import FP32_BYTES


class PerTensorOffloadPhases:
    """Each phase is what the rank holds, by category, beside its weights."""

    def __init__(self, held: StageActivations) -> None:
        self._held = held
        self._stage = held.stage
        self._layouts = layouts = held.stage.layouts
        self._reduces = layouts.peers > 1
        self._streams = layouts.offloads("parameters") | ((layouts.zero == 3) & self._reduces)
        # Adapters' gradients are too small to count.
        self._gradient_bytes = 0.0 if layouts.frozen else layouts.compute_bytes

    def all(self) -> list[Tally]:
        """Return every phase."""
        return [
            self.initialisation(),
            self.loss(),
            self.backward_of_head(),
            self.reduction_of_head(),
            self.backward_of_last_layer(),
            self.backward_of_embedding(),
        ]

    def initialisation(self) -> Tally:
        """Return what is held while the weights are drawn in fp32."""
        stage = self._stage
        return Tally(buffers=FP32_BYTES * np.maximum(stage.larger_end, stage.largest_matrix))

    def loss(self) -> Tally:
        """Return what is held while the loss is worked out."""
        return self._at_head + {"logits": self._held.activations.loss}

    def backward_of_head(self) -> Tally:
        """Return what is held while the logits' gradient becomes the head's."""
        logits = self._held.activations.logit_gradient
        return self._at_head + {
            "logits": logits,
            "buffers": self._gradient_bytes * self._stage.head,
        }

    def reduction_of_head(self) -> Tally:
        """Return what is held while an untied head's gradient is reduced."""
        stage = self._stage
        return self._at_head + {"buffers": when(~stage.tied, self._arriving * stage.head)}

    def backward_of_last_layer(self) -> Tally:
        """Return what is held as backward enters the layers, with all activations still there."""
        layouts, stage, held = self._layouts, self._stage, self._held
        # One matrix's gradient is being reduced, or is made while the one before it leaves.
        element_bytes = np.maximum(self._arriving, self._gradient_bytes + self._leaving)
        # Compiled code returns all of a layer's gradients at once.
        others = when(layouts.compiled, stage.largest_layer - stage.largest_matrix)
        gradients = element_bytes * stage.largest_matrix + self._gradient_bytes * others
        waiting = when(stage.tied, self._embedding_gradient)
        return Tally(
            activations=held.on_device + held.in_first_backward,
            gathered=when(self._streams, 2 * stage.largest_layer_bytes),
            buffers=gradients + waiting + held.activations.unpacked_matrix,
        )

    def backward_of_embedding(self) -> Tally:
        """Return what is held while the embedding's gradient is built and reduced."""
        stage = self._stage
        # A tied matrix has a gradient from each end, and then their sum.
        building = np.where(stage.tied, 3, 1) * self._embedding_gradient
        return Tally(buffers=np.maximum(building, self._arriving * stage.embedding))

    @cached_property
    def _embedding_gradient(self) -> Column:
        return self._gradient_bytes * self._stage.embedding

    @cached_property
    def _at_head(self) -> Tally:
        stage, held = self._stage, self._held
        streamed = self._layouts.compute_bytes * stage.head + stage.largest_layer_bytes
        return Tally(
            activations=held.at_head + held.activations.final_norm,
            gathered=when(self._streams, streamed),
        )

    @cached_property
    def _arriving(self) -> Column:
        """The most bytes that one element of a new gradient takes until it has been reduced."""
        layouts = self._layouts
        if layouts.frozen:
            return 0.0
        grad_bytes, compute_bytes = layouts.grad_bytes, layouts.compute_bytes
        widening = when(grad_bytes != compute_bytes, grad_bytes + compute_bytes)
        # A reduce-scatter makes this rank's share of it, and gloo's makes a copy too.
        scattering = 1 / layouts.shards + (1 if layouts.on_cpu else 0)
        reducing = grad_bytes * (1 + when(layouts.zero > 0, scattering))
        return np.where(self._reduces, np.maximum(reducing, widening), compute_bytes)

    @cached_property
    def _leaving(self) -> Column:
        """The bytes that one element takes on its way to the host."""
        layouts = self._layouts
        if layouts.frozen:
            return 0.0
        reduced = layouts.grad_bytes / np.where(layouts.zero > 0, layouts.shards, 1)
        return np.where(self._reduces, reduced, layouts.compute_bytes)
