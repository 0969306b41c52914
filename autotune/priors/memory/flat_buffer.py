"""The phases of a step in Megatron, whose matmuls add gradients straight to one flat buffer.

That buffer lasts and is reduced in place, so backward makes and copies almost no gradient.
From ZeRO-2 on, Megatron-FSDP has buckets in its place, and the phases of `micro_batch.py`.
"""

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.activations import StageActivations
from autotune.priors.optimizer_state import host_share, steps_16_bit_tensors
from autotune.priors.stages import Stage
from autotune.workload.shard import FP32_BYTES

# Megatron-FSDP lets the gradients of two layers wait to be reduced, up to so many elements.
QUEUED_LAYERS = 2
MOST_QUEUED_ELEMENTS = 10**9


def queued_gradient_bytes(stage: Stage) -> Column:
    """Return the whole gradients that wait in Megatron-FSDP's queue, late in a backward pass."""
    layouts = stage.layouts
    if not layouts.problem.framework.fused_gradient_accumulation or layouts.frozen:
        return 0.0
    layer = stage.largest_layer
    # It shortens the queue to its capacity, and then adds the layer that has just ended.
    queued = np.minimum(QUEUED_LAYERS * layer, MOST_QUEUED_ELEMENTS) + layer
    elements = np.minimum(queued, np.maximum(0, stage.layers - 1) * layer)
    return when((layouts.zero >= 2) & (layouts.shards > 1), elements * layouts.grad_bytes)


class FlatBufferPhases:
    """Each phase is what the rank holds, by category, beside its weights and optimizer state."""

    def __init__(self, held: StageActivations, gradient_bytes: Column) -> None:
        self._held = held
        self._stage = held.stage
        self._layouts = held.stage.layouts
        self._activations = held.activations
        self._gradient_bytes = gradient_bytes

    def all(self) -> list[Tally]:
        """Return every phase that this stage can go through."""
        phases = [self.backward_of_last_layer(), self.optimizer_step()]
        if np.any(self._stage.last):
            phases += [self.loss(), self.backward_of_head()]
        if np.any(self._stage.first):
            phases.append(self.backward_of_embedding())
        return [phase + {"gradients": self._gradient_bytes} for phase in phases]

    def loss(self) -> Tally:
        """Return what is held while the loss is worked out."""
        return self._at_head(Tally(logits=self._activations.loss))

    def backward_of_head(self) -> Tally:
        """Return what is held while the logits' gradient becomes the head's."""
        placeholder = self._placeholder_bytes(self._stage.head)
        return self._at_head(Tally(logits=self._activations.logit_gradient, buffers=placeholder))

    def backward_of_last_layer(self) -> Tally:
        """Return what is held as backward enters the layers, with all activations still there."""
        stage, held = self._stage, self._held
        # A tied matrix's placeholder waits for the embedding's gradient.
        elements = stage.largest_matrix + when(stage.tied, stage.head)
        # The residual stream's gradient lies beside that of a block's result.
        in_stream = 2 * self._activations.between_stages
        return Tally(
            activations=held.on_device + held.in_backward + in_stream,
            buffers=self._placeholder_bytes(elements),
        )

    def backward_of_embedding(self) -> Tally:
        """Return what is held while torch builds the embedding's gradient, which is not fused."""
        stage = self._stage
        gradient = self._layouts.compute_bytes * stage.embedding
        # Autograd adds it to a tied matrix's placeholder.
        summed = when(stage.tied, gradient + self._placeholder_bytes(stage.head))
        return Tally(
            activations=self._held.of_other_micro_batches,
            buffers=when(stage.first, gradient + summed),
        )

    def optimizer_step(self) -> Tally:
        """Return what is held while the optimizer steps, which widens 16-bit gradients to fp32."""
        layouts, trained = self._layouts, self._stage.trained
        stepped = np.where(layouts.zero >= 1, trained.sharded(layouts), trained.whole)
        widens = (layouts.grad_bytes < FP32_BYTES) & ~steps_16_bit_tensors(layouts)
        return Tally(gradients=when(widens, FP32_BYTES * stepped * (1 - host_share(layouts))))

    def _at_head(self, added: Tally) -> Tally:
        added = added + {"activations": self._activations.final_norm}
        return Tally(activations=self._held.at_head) + added.when(self._stage.last)

    def _placeholder_bytes(self, elements: Column) -> Column:
        """Return the size of the empty gradients that matmuls hand to autograd."""
        if self._layouts.problem.framework.layer_library == "transformer_engine":
            return 0.0  # it keeps them, so they count with the workspaces
        return self._layouts.compute_bytes * elements
