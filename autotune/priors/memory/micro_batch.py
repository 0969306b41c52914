"""The phases in which memory can peak while a rank runs its micro-batches one after the other.

Activations fill a rank as backward begins, and gradients as it ends.
"""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.activations import StageActivations, forward_bytes_per_token
from autotune.priors.memory.flat_buffer import queued_gradient_bytes
from autotune.priors.memory.gathered import GatheredWeights
from autotune.priors.memory.gradient_buffers import GradientBuffers
from autotune.priors.memory.reference import ReferenceModel
from autotune.priors.memory.state import State
from autotune.workload.passes import REFERENCE
from autotune.workload.shard import FP32_BYTES

# Quantising a matrix takes this many fp32 copies of it.
COPIES_TO_QUANTISE = 2.3
# The forward pass of the loss holds the logits' fp32 copy and their log-probabilities.
FORWARD_BYTES_PER_LOGIT = 2 * FP32_BYTES


class MicroBatchPhases:
    """Each phase is what the rank holds, by category, beside its weights and optimizer state.

    The last micro-batch reduces gradients. The one before it may hold more copies and activations.
    """

    def __init__(
        self, held: StageActivations, state: State, gathered: GatheredWeights, *, is_last: bool
    ) -> None:
        self._held = held
        self._state = state
        self._gathered = gathered
        self._is_last = is_last
        self._stage = held.stage
        self._layouts = held.stage.layouts
        self._activations = held.activations
        self._buffers = GradientBuffers(held.stage, state, is_last=is_last)

    def all(self) -> list[Tally]:
        """Return every phase that this stage can go through."""
        layouts, stage = self._layouts, self._stage
        phases = [self.backward_of_last_layer()]
        if layouts.frozen and layouts.sharding.copies_out_of_gathers:
            phases.append(self.forward_of_last_layer())
        if REFERENCE in layouts.problem.workload.passes:
            phases += self.reference_pass()
        if np.any(stage.last):
            of_head = (self.loss(), self.backward_of_head(), self.reduction_of_head())
            phases += [phase.when(stage.last) for phase in of_head]
        phases.append(self.backward_of_first_layer())
        if layouts.frozen and layouts.native_code:
            phases.append(self.initialisation())
        if np.any(stage.first):
            of_embedding = (self.backward_of_embedding(), self.reduction_of_embedding())
            phases += [phase.when(stage.first) for phase in of_embedding]
        return phases

    def initialisation(self) -> Tally:
        """Return what is held while the frozen weights are drawn in fp32."""
        stage = self._stage
        elements = np.maximum(stage.larger_end, COPIES_TO_QUANTISE * stage.largest_matrix)
        return Tally(buffers=FP32_BYTES * elements)

    def forward_of_last_layer(self) -> Tally:
        """Return what is held while a layer is copied out of its gather, beside two others."""
        held = self._held
        return Tally(
            activations=held.on_device - held.one_layer, gathered=self._gathered.in_layers(3)
        )

    def reference_pass(self) -> list[Tally]:
        """Return what is held while the reference runs a layer, and then its head.

        DPO's follows the policy's forward pass. GRPO's comes before all the micro-batches.
        """
        layouts, stage = self._layouts, self._stage
        workload = layouts.problem.workload
        held = Tally(gradients=when(~self._state.frees_gradients, self._state.gradients))
        logits = when(stage.last, self._activations.loss)
        saved_logits = 0.0
        if workload.passes[0] != REFERENCE:
            held = self._at_head
            # Unfused, the policy's log-probabilities are one of the copies that the loss holds.
            is_saved = stage.last & ~layouts.fused_loss
            saved_logits = when(is_saved, FP32_BYTES * self._activations.logit_count)
        if workload.has_reference_model:
            held = held + {"reference": ReferenceModel(stage).gathered}
        in_layer = layouts.tokens * forward_bytes_per_token(stage)
        return [held + Tally(activations=in_layer, logits=saved_logits), held + {"logits": logits}]

    def loss(self) -> Tally:
        """Return what is held while the loss is worked out."""
        return self._at_head + {"logits": self._activations.loss}

    def backward_of_head(self) -> Tally:
        """Return what is held while the logits' gradient becomes the head's."""
        new = Tally(logits=self._activations.logit_gradient, buffers=self._buffers.head.new)
        return self._at_head + new

    def reduction_of_head(self) -> Tally:
        """Return what is held while an untied head's gradient is reduced."""
        stage = self._stage
        freed_copy = when(~self._keeps_copy, self._gathered.head)
        return Tally(
            self._at_head,
            gathered=self._at_head["gathered"] - freed_copy,
            buffers=when(~stage.tied, self._buffers.head.reduction),
        )

    def backward_of_last_layer(self) -> Tally:
        """Return what is held as backward enters the layers, with all activations still there."""
        stage, buffers, held = self._stage, self._buffers, self._held
        # A tied matrix's gradient waits for the embedding's. That of an untied head is reduced.
        head_gradient = np.where(stage.tied, buffers.head.new, buffers.head.stored)
        return Tally(
            gradients=buffers.earlier + when(stage.last, head_gradient),
            activations=held.on_device + held.in_first_backward,
            gathered=self._gathered.in_layers(2) - self._freed_by_backward(),
            buffers=self._layer_buffers - self._gradients_in_freed_memory(),
        )

    def backward_of_first_layer(self) -> Tally:
        """Return what is held as backward leaves the layers, with nearly all gradients there."""
        held, gathered, at_end = self._held, self._gathered, self._at_end
        resident = np.where(self._keeps_copy, self._whole_copy, gathered.embedding_in_layers)
        waiting = when(self._stage.tied, self._buffers.head.new) + queued_gradient_bytes(
            self._stage
        )
        return Tally(
            gradients=at_end["gradients"] - self._shards_still_to_come(),
            activations=at_end["activations"] + held.one_layer + held.in_backward,
            gathered=resident + 2 * gathered.one_layer,
            buffers=self._layer_buffers + waiting,
        )

    def backward_of_embedding(self) -> Tally:
        """Return what is held while the embedding's gradient is built."""
        layouts, stage, buffers = self._layouts, self._stage, self._buffers
        # Under torch's tensor parallelism it is built whole, and then cut. A tied matrix also has
        # the head's gradient, and then their sum.
        in_torch = np.where(layouts.tp > 1, layouts.tp + 1, 1) + when(stage.tied, 2)
        copies = np.where(layouts.sharding.casts, in_torch, 1)
        building = copies * buffers.embedding.new
        return self._at_end + {"buffers": buffers.layer_reduction + building}

    def reduction_of_embedding(self) -> Tally:
        """Return what is held while the embedding's gradient is reduced."""
        return Tally(
            self._at_end,
            gathered=when(self._keeps_copy, self._whole_copy),
            buffers=self._buffers.embedding.reduction,
        )

    @cached_property
    def _keeps_copy(self) -> Column:
        """Whether the copy of the weights stays for the next micro-batch."""
        return ~self._layouts.sharding.gathers_each_pass & (not self._is_last)

    @cached_property
    def _whole_copy(self) -> Column:
        return self._gathered.whole + self._gathered.adapters

    @cached_property
    def _layer_buffers(self) -> Column:
        return self._buffers.in_a_layer + self._unpacked_matrix

    @cached_property
    def _unpacked_matrix(self) -> Column:
        """The largest 4-bit matrix while it is in use. Bitsandbytes unpacks it in one kernel."""
        layouts = self._layouts
        if layouts.native_code or layouts.problem.job.adapter != "qlora":
            return self._activations.unpacked_matrix
        matrices = layouts.problem.workload.stack.matrices.values()
        return layouts.compute_bytes * max(matrix.elements for matrix in matrices) / layouts.tp

    @cached_property
    def _forward_logits(self) -> Column:
        """The most that the loss holds before its backward begins."""
        activations = self._activations
        logit_bytes = self._layouts.compute_bytes + FORWARD_BYTES_PER_LOGIT
        return np.minimum(activations.loss, logit_bytes * activations.logit_count)

    @cached_property
    def _at_head(self) -> Tally:
        """What all the head's phases hold."""
        final_norm = when(self._stage.last, self._activations.final_norm)
        return Tally(
            gradients=self._buffers.earlier,
            activations=self._held.at_head + final_norm,
            gathered=self._gathered.at_head(),
        )

    @cached_property
    def _at_end(self) -> Tally:
        """What is held once the layers are done, and only the embedding's gradient is missing."""
        missing = when(self._stage.first, self._buffers.embedding.stored)
        return Tally(
            gradients=self._state.gradients - missing,
            activations=0.0 if self._is_last else self._held.of_other_micro_batches,
            gathered=np.where(self._keeps_copy, self._whole_copy, self._gathered.embedding),
        )

    def _gradients_in_freed_memory(self) -> Column:
        """Return the part of a layer's gradients that is made only once activations have gone.

        By then its own are freed, and so are those of the layer that is being reduced.
        """
        layouts, held = self._layouts, self._held
        if not layouts.sharding.allocates_gradients_late:
            return 0.0
        freed_layers = np.where(layouts.offloads("activations"), 1, 2)
        freed = held.in_first_backward + freed_layers * held.one_layer
        return when(layouts.sharding.copies_trained_weights, np.minimum(self._buffers.layer, freed))

    def _freed_by_backward(self) -> Column:
        """Return what FSDP2 has freed of a whole copy, by the time that it reduces a first layer.

        In a step's last micro-batch, each unit is freed once its backward is over.
        """
        stage, sharding = self._stage, self._layouts.sharding
        if not (self._is_last and sharding.allocates_gradients_late) or self._layouts.frozen:
            return 0.0
        units = when(stage.last & ~stage.tied, self._gathered.head) + stage.largest_layer_bytes
        return when(sharding.stores_shards & ~sharding.gathers_each_pass, units)

    def _shards_still_to_come(self) -> Column:
        """Return the gradients' shards that the two gathered layers do not have yet."""
        sharding = self._layouts.sharding
        if not sharding.allocates_gradients_late:
            return 0.0
        two_layers = np.minimum(self._at_end["gradients"], 2 * self._buffers.layer_stored)
        return when(sharding.gathers_each_pass, two_layers)
