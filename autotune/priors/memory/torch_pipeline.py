"""The phases in which a stage's memory can peak under torch's pipeline schedules.

These reduce no gradient until a chunk's last backward pass is over, and they hold on to what
passes between the stages.
"""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.mechanisms.pipeline_runtime import GATHERED_CHUNKS
from autotune.priors.memory.activations import StageActivations
from autotune.priors.memory.gathered import GatheredWeights
from autotune.priors.memory.state import State
from autotune.workload.shard import FP32_BYTES


class TorchPipelinePhases:
    """Each phase is what the rank holds, by category, beside its weights and optimizer state."""

    def __init__(self, held: StageActivations, state: State, gathered: GatheredWeights) -> None:
        self._held = held
        self._stage = held.stage
        self._layouts = layouts = held.stage.layouts
        self._activations = held.activations
        self._gradients = state.gradients
        self._gathered = np.minimum(1, GATHERED_CHUNKS / layouts.vpp) * gathered.whole
        self._gpipe = layouts.recipes.have("pp_schedule", "gpipe")
        self._zero_bubble = layouts.recipes.have("pp_schedule", "zero_bubble")
        # Only 1F1B lets go of what it has sent before the step ends.
        self._keeps_sent = self._gpipe | self._zero_bubble | (layouts.vpp > 1)

    def all(self) -> list[Tally]:
        """Return every phase."""
        # If all the forward passes come first, the gradients arrive only as the activations go.
        refills = self._layouts.micro_batches > self._stage.in_flight
        first_backward = self._backward(finished=0, gradients=when(refills, self._gradients))
        finished = when(~refills, np.minimum(1, self._stage.in_flight))
        second_backward = self._backward(finished=finished, gradients=self._gradients)
        return [*first_backward, *second_backward, self.backward_of_embedding(), self.reduction()]

    def backward_of_embedding(self) -> Tally:
        """Return what is held while the embedding's gradient is built whole, and then cut by tp."""
        layouts, stage = self._layouts, self._stage
        copies = np.where(layouts.tp > 1, layouts.tp + 1, 1)
        return self._at_end + {
            "activations": np.maximum(0, stage.in_flight - 1) * self._held.one_micro_batch,
            "buffers": when(stage.first, copies * layouts.compute_bytes * stage.embedding),
        }

    def reduction(self) -> Tally:
        """Return what is held while a unit's gradients are copied to be reduced."""
        layouts, stage = self._layouts, self._stage
        unit = np.maximum(stage.largest_layer, when(stage.first, stage.embedding))
        # Two fp32 copies come as the unit's gathered weights go.
        added = unit * (2 * FP32_BYTES - layouts.compute_bytes)
        return self._at_end + {"buffers": when(layouts.sharding.copies_trained_weights, added)}

    def _backward(self, finished: Column, gradients: Column) -> list[Tally]:
        """Return the phases of the loss, the head and a layer, after so many micro-batches."""
        stage, held, activations = self._stage, self._held, self._activations
        put_off = np.maximum(0, self._put_off - 1) * self._kept_for_weights
        base = Tally(
            gradients=gradients,
            activations=put_off - finished * held.one_micro_batch,
            logits=np.maximum(0, self._waiting_heads - 1 - finished) * self._kept_in_head,
            gathered=self._gathered,
            buffers=self._received + self._sent,
        )
        final_norm = when(stage.last, activations.final_norm)
        at_head = base + {
            "activations": stage.in_flight_at_head * held.one_micro_batch + final_norm
        }
        return [
            at_head + {"logits": when(stage.last, activations.loss)},
            at_head + self._in_head,
            base + self._in_layer,
        ]

    @cached_property
    def _in_head(self) -> Tally:
        gradient = self._layouts.compute_bytes * self._stage.head
        in_head = Tally(logits=self._activations.logit_gradient, buffers=gradient)
        return in_head.when(self._stage.last)

    @cached_property
    def _in_layer(self) -> Tally:
        layouts, stage, held = self._layouts, self._stage, self._held
        own_put_off = when(self._put_off > 0, self._kept_for_weights)
        head_waits = stage.last & self._zero_bubble & (layouts.vpp == 1)
        # A 16-bit gradient waits for the rest of its layer, to be added up.
        is_16_bit = layouts.compute_bytes < FP32_BYTES
        return Tally(
            activations=held.in_flight + held.in_first_backward + own_put_off,
            logits=when(head_waits, self._kept_in_head),
            buffers=when(is_16_bit, layouts.compute_bytes * stage.largest_layer),
        )

    @cached_property
    def _at_end(self) -> Tally:
        buffers = np.where(self._keeps_sent, 2, 1) * self._received
        return Tally(gradients=self._gradients, gathered=self._gathered, buffers=buffers)

    @cached_property
    def _received(self) -> Column:
        """The buffers to receive into, of which every micro-batch has its own."""
        layouts, stage = self._layouts, self._stage
        # Each chunk gets an activation and a gradient, but for the two ends of the model.
        receives = 2 * layouts.vpp - when(stage.first, 1) - when(stage.last, 1)
        return layouts.micro_batches * receives * self._activations.between_stages

    @cached_property
    def _sent(self) -> Column:
        """The tensors that have been sent and are still held."""
        stage = self._stage
        sending_chunks = self._layouts.vpp - when(stage.last, 1)
        awaiting_backward = stage.in_flight * sending_chunks * self._activations.between_stages
        late_in_the_step = np.maximum(awaiting_backward, self._received - awaiting_backward)
        return np.where(self._keeps_sent & ~self._gpipe, late_in_the_step, awaiting_backward)

    @cached_property
    def _put_off(self) -> Column:
        """How many micro-batches wait under zero-bubble for the gradients of their weights."""
        layouts, stage = self._layouts, self._stage
        splits_backward = self._zero_bubble & ~(stage.first & (layouts.vpp == 1))
        return when(splits_backward, np.minimum(layouts.micro_batches, stage.index + 1))

    @cached_property
    def _kept_for_weights(self) -> Column:
        """What each of those keeps, in one chunk."""
        return self._held.output_gradients / self._layouts.vpp

    @cached_property
    def _waiting_heads(self) -> Column:
        """How many micro-batches wait in the head."""
        waiting = np.where(self._gpipe, self._layouts.micro_batches, np.maximum(1, self._put_off))
        return when(self._stage.last, waiting)

    @cached_property
    def _kept_in_head(self) -> Column:
        """What each of those keeps: log-probabilities, or with zero-bubble the logits' gradient."""
        layouts, activations = self._layouts, self._activations
        element_bytes = np.where(self._gpipe, FP32_BYTES, layouts.compute_bytes)
        logits = when(~layouts.fused_loss, activations.logit_count * element_bytes)
        return activations.final_norm + logits
