"""The moments of a micro-batch that every sharding library goes through.

The model's activations are the same under all of them. A subclass says what its library adds.
"""

from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.micro_batch import MicroBatchPhases
from autotune.workload.passes import REFERENCE


class LibraryPhases(MicroBatchPhases, ABC):
    """Each abstract member is what the library holds then: gradients, gathers and buffers."""

    def all(self) -> list[Tally]:
        stage = self._stage
        phases = self._phases_of_layers()
        if REFERENCE in self._layouts.problem.workload.passes:
            phases += self.reference_pass()
        if np.any(stage.last):
            phases += [phase.when(stage.last) for phase in self._phases_of_head()]
        if np.any(stage.first):
            others = Tally(activations=self._of_other_micro_batches)
            phases += [(others + phase).when(stage.first) for phase in self._in_embedding()]
        return phases

    @abstractmethod
    def _in_loss(self) -> Tally:
        """Return what it holds from the head's forward pass to the loss's backward."""

    @abstractmethod
    def _in_head_forward(self) -> Tally:
        """Return what it holds once it has gathered the head, until the loss is known."""

    @abstractmethod
    def _in_head_backward(self) -> Tally:
        """Return what it holds beside the new gradient of the head's matrix."""

    @abstractmethod
    def _in_last_layer(self) -> Tally:
        """Return what it holds as the last layer's backward begins."""

    @abstractmethod
    def _in_first_layer(self) -> Tally:
        """Return what it holds as the first layer's backward begins."""

    @abstractmethod
    def _in_embedding(self) -> list[Tally]:
        """Return what it holds while the embedding's gradient is built, and then reduced."""

    @abstractmethod
    def _layer_reduction_bytes(self) -> Column:
        """Return what a layer's new gradients take at most, with their copies for the reduction."""

    def _in_head_reduction(self) -> Tally | None:
        """Return what it holds while it reduces the head's gradient, if it does so right away."""
        return None

    def _phases_of_head(self) -> list[Tally]:
        activations = self._activations
        saved = self._saved_at_head
        new_gradient = self._gradient_of(self._stage.head)
        phases = [
            saved + self._in_head_forward() + {"logits": self._forward_logits},
            self.loss(),
            saved
            + self._in_head_backward()
            + Tally(logits=activations.logit_gradient, buffers=new_gradient),
        ]
        if reducing := self._in_head_reduction():
            phases.append(Tally(activations=self._held.at_head) + reducing)
        return phases

    def _phases_of_layers(self) -> list[Tally]:
        """Return the first and the last layer's backward, each as it begins and as it ends."""
        held, others = self._held, self._of_other_micro_batches
        last, first = self._in_last_layer(), self._in_first_layer()
        # The activations peak in the MLP, when only its last matrix has a gradient.
        computing = self._gradient_of(self._stage.largest_matrix) + self._unpacked_matrix
        reducing = self._layer_reduction_bytes()
        return [
            last + Tally(activations=held.on_device + held.in_first_backward, buffers=computing),
            last + Tally(activations=held.on_device - held.one_layer, buffers=reducing),
            first
            + Tally(activations=others + held.one_layer + held.in_backward, buffers=computing),
            first + Tally(activations=others, buffers=reducing),
        ]

    @cached_property
    def _saved_at_head(self) -> Tally:
        final_norm = when(self._stage.last, self._activations.final_norm)
        return Tally(activations=self._held.at_head + final_norm)

    @cached_property
    def _at_head(self) -> Tally:
        return self._saved_at_head + self._in_loss()

    @cached_property
    def _of_other_micro_batches(self) -> Column:
        return 0.0 if self._is_last else self._held.of_other_micro_batches

    @cached_property
    def _has_earlier(self) -> Column:
        """Whether an earlier micro-batch of this step has left its gradients."""
        return self._layouts.micro_batches > (1 if self._is_last else 2)

    @cached_property
    def _adapter_elements(self) -> Column:
        return self._stage.trained.whole if self._layouts.frozen else 0.0

    def _gradient_of(self, elements: Column) -> Column:
        """Return the size of these weights' new gradients. Adapters' are too small to count."""
        return 0.0 if self._layouts.frozen else self._layouts.compute_bytes * elements

    def _gloo_copy_of(self, size_bytes: Column) -> Column:
        """Return the size of the copy that gloo makes to reduce-scatter a buffer. NCCL has none."""
        return size_bytes if self._layouts.on_cpu else 0.0


class FsdpPhases(LibraryPhases):
    """Both versions of FSDP keep whole 16-bit gradients under `no_sync`, and else shards."""

    @cached_property
    def _defers(self) -> Column:
        return self._layouts.sharding.defers_reduction

    @cached_property
    def _reduces(self) -> Column:
        """Whether this micro-batch's gradients are reduced."""
        return ~self._defers | self._is_last

    @cached_property
    def _whole_gradients(self) -> Column:
        return self._stage.trained.whole * self._layouts.compute_bytes

    @cached_property
    def _earlier(self) -> Column:
        """The gradients that are there as the micro-batch begins."""
        stored = np.where(self._defers, self._whole_gradients, self._state.gradients)
        return when(self._has_earlier, stored)

    def _gradients_before(self, elements: Column) -> Column:
        """Return the stored gradients while backward has yet to reach so many weights."""
        share = 0.0 if self._layouts.frozen else elements / self._stage.parameters.whole
        done: Column = np.where(self._reduces, self._state.gradients, self._whole_gradients)
        return share * self._earlier + (1 - share) * done

    @cached_property
    def _layer(self) -> Column:
        """The size of one gathered layer."""
        return self._stage.largest_layer_bytes

    @cached_property
    def _all_layers(self) -> Column:
        """The size of all the layers' gathered weights, with their adapters."""
        stage = self._stage
        whole = stage.parameters.whole * stage.bytes_per_weight
        elements = self._adapter_elements - stage.outside_layers
        return whole + elements * self._layouts.compute_bytes

    def _layers(self, window: int) -> Column:
        """Return the size of so many gathered layers, or of all if forward frees none."""
        return np.where(self._layouts.zero == 3, window * self._layer, self._all_layers)
