"""DeepSpeed's ZeRO stages, which gather weights and reduce gradients tensor by tensor.

This follows `stage_1_and_2.py`, `stage3.py` and `bf16_optimizer.py` of DeepSpeed 0.20.
"""

from functools import cached_property

import numpy as np

from autotune.frameworks.deepspeed.sizes import written_sizes
from autotune.priors.columns import Column, Tally, when
from autotune.priors.memory.libraries.phases import LibraryPhases
from autotune.workload.shard import FP32_BYTES

FP64_BYTES = 8
# ZeRO-1 with fp32 gradients of BF16 weights all-reduces so many at a time, whatever its bucket.
BF16_OPTIMIZER_BUCKET = 5e8


class DeepSpeedPhases(LibraryPhases):
    """Gradients pass through a bucket into a 16-bit partition, which the step widens to fp32."""

    def all(self) -> list[Tally]:
        if not self._is_last:
            return super().all()
        after_backward = [self.all_reduce_after_backward(), self.widening_of_gradients()]
        return [*super().all(), *after_backward, self.optimizer_step()]

    def all_reduce_after_backward(self) -> Tally:
        """Return what is held while ZeRO-1 sums its whole gradients, and copies out its part."""
        layouts, trained = self._layouts, self._stage.trained.whole
        flattened = np.minimum(trained, BF16_OPTIMIZER_BUCKET) * (FP32_BYTES + 2)
        buffers = np.where(
            self._has_bf16_optimizer,
            flattened,
            self._buckets + self._flattened_bucket + self._partition,
        )
        return Tally(gradients=self._all_gradients, buffers=buffers).when(layouts.zero == 1)

    def widening_of_gradients(self) -> Tally:
        """Return what is held while the step takes the gradients' norm, joins and widens them."""
        layouts = self._layouts
        widened = when(layouts.grad_bytes < FP32_BYTES, FP32_BYTES)
        joined = when(~self._steps_in_place, (layouts.grad_bytes + widened) * self._stepped_at_once)
        copies = np.maximum(joined, self._norm_bytes(self._largest_trained))
        return Tally(gradients=self._stored_at_step, buffers=copies).when(self._steps_on_device)

    def optimizer_step(self) -> Tally:
        """Return what is held while the optimizer steps a partition, or a sub-group of one."""
        layouts, state = self._layouts, self._state
        # ZeRO-1 and ZeRO-2 free the gradients that they have widened.
        stored = when((layouts.zero == 3) | self._steps_in_place, self._stored_at_step)
        widened = when(~self._steps_in_place, FP32_BYTES * self._stepped_at_once)
        share = self._stepped_at_once / self._stage.trained.sharded(layouts)
        scratch = share * state.step_scratch + state.matrix_scratch
        return Tally(gradients=stored + widened, buffers=scratch).when(self._steps_on_device)

    @cached_property
    def _stepped_at_once(self) -> Column:
        """The weights that are stepped together: a rank's partition, or ZeRO-3's sub-group."""
        layouts = self._layouts
        partition = self._stage.trained.sharded(layouts)
        # A sub-group ends only with the tensor that fills it.
        largest = self._largest_trained / layouts.shards
        sub_group = np.maximum(layouts.problem.framework.deepspeed_sub_group, largest)
        return np.where(layouts.zero == 3, np.minimum(partition, sub_group), partition)

    @cached_property
    def _steps_in_place(self) -> Column:
        """Whether the gradients were added up in the flat fp32 buffer that the optimizer reads."""
        layouts = self._layouts
        return (layouts.zero < 3) & (layouts.grad_bytes > layouts.compute_bytes)

    @cached_property
    def _stored_at_step(self) -> Column:
        """The gradients as the step begins. ZeRO-1 has freed those outside its partition."""
        has_only_partition = (self._layouts.zero == 1) & ~self._has_bf16_optimizer
        return np.where(has_only_partition, self._partition, self._all_gradients)

    @cached_property
    def _bucket_elements(self) -> Column:
        return written_sizes(self._layouts.problem)["reduce_bucket_size"]

    @cached_property
    def _prefetched_elements(self) -> Column:
        """How many weights each module that runs under ZeRO-3 fetches ahead."""
        return written_sizes(self._layouts.problem)["stage3_prefetch_bucket_size"]

    @cached_property
    def _steps_on_device(self) -> Column:
        return ~self._layouts.offloads("optimizer")

    @cached_property
    def _has_bf16_optimizer(self) -> Column:
        """Whether whole fp32 gradients last, beside the 16-bit ones that autograd makes."""
        layouts = self._layouts
        is_widened = layouts.grad_bytes > layouts.compute_bytes
        return (layouts.zero == 1) & is_widened & self._steps_on_device

    @cached_property
    def _largest_trained(self) -> Column:
        """The size of the largest trained tensor. Adapters are too small to count."""
        stage = self._stage
        at_the_ends = when(stage.first | stage.last, stage.larger_end)
        return 0.0 if self._layouts.frozen else np.maximum(at_the_ends, stage.largest_matrix)

    @cached_property
    def _all_gradients(self) -> Column:
        """The stored gradients once backward is over. ZeRO-1 keeps them whole, even to offload."""
        layouts = self._layouts
        whole = layouts.compute_bytes * self._stage.trained.whole
        in_stage_1 = whole + when(self._has_bf16_optimizer, self._state.gradients)
        return np.where(layouts.zero == 1, in_stage_1, self._state.gradients)

    @cached_property
    def _earlier(self) -> Column:
        """The gradients that are there as the micro-batch begins."""
        lasting = when(~self._state.frees_gradients, self._state.gradients)
        return np.where(self._has_earlier, self._all_gradients, lasting)

    @cached_property
    def _partition(self) -> Column:
        """The buffer into which ZeRO-1 and ZeRO-2 copy this rank's part of the new gradients."""
        layouts = self._layouts
        size_bytes = layouts.compute_bytes * self._stage.trained.sharded(layouts)
        return when(self._steps_on_device, size_bytes)

    @cached_property
    def _buckets(self) -> Column:
        """The buckets that ZeRO-1 and ZeRO-2 allocate in backward. ZeRO-3's one lasts."""
        layouts = self._layouts
        count = np.where(layouts.recipes.have("dp_overlap", True), 2, 1)
        return count * self._bucket_elements * layouts.compute_bytes

    @cached_property
    def _flattened_bucket(self) -> Column:
        """The copy of a full bucket that is reduced. A larger tensor is reduced where it lies."""
        layouts, stage = self._layouts, self._stage
        elements = np.minimum(self._bucket_elements, stage.trained.whole)
        return layouts.compute_bytes * elements

    @cached_property
    def _in_backward(self) -> Tally:
        """The gradients and the buckets once backward has begun, on the rank that has the head."""
        layouts = self._layouts
        is_stage_2 = layouts.zero == 2
        has_buckets = is_stage_2 | ((layouts.zero == 1) & layouts.recipes.have("dp_overlap", True))
        # The first micro-batch's partition becomes the stored gradients, unless those are wider.
        has_both = self._has_earlier | (layouts.grad_bytes > layouts.compute_bytes)
        in_stage_2 = self._state.gradients + when(has_both, self._partition)
        return Tally(
            gradients=np.where(is_stage_2, in_stage_2, self._earlier),
            buffers=when(has_buckets, self._buckets),
        )

    @cached_property
    def _live(self) -> Column:
        """What ZeRO-3 keeps gathered.

        Every module that runs prefetches some more, until the limit on live parameters is reached.
        Forward also keeps the last weights, if backward returns to them within the reuse distance.
        """
        problem, stage = self._layouts.problem, self._stage
        elements = problem.framework.deepspeed_max_reuse_distance / 2
        if self._prefetched_elements:
            elements = max(elements, problem.framework.deepspeed_max_live_parameters)
        elements = np.clip(elements, stage.largest_matrix, stage.parameters.whole)
        adapter_bytes = FP32_BYTES * self._adapter_elements / stage.parameters.whole
        return self._if_gathered(elements * (stage.bytes_per_weight + adapter_bytes))

    def _if_gathered(self, size_bytes: Column) -> Column:
        return when(self._layouts.zero == 3, size_bytes)

    @cached_property
    def _head(self) -> Column:
        return self._if_gathered(self._layouts.compute_bytes * self._stage.head)

    @cached_property
    def _embedding(self) -> Column:
        stage = self._stage
        return self._if_gathered(when(stage.first, self._layouts.compute_bytes * stage.embedding))

    def _in_loss(self) -> Tally:
        return Tally(gradients=self._earlier, gathered=np.maximum(self._live, self._head))

    def _in_head_forward(self) -> Tally:
        return self._in_loss()

    def _phases_of_head(self) -> list[Tally]:
        # Tensors that are fetched together share a buffer, out of which each is then copied.
        is_small = self._prefetched_elements < self._stage.largest_matrix
        buffer = when(self._layouts.frozen | ~is_small, self._head)
        return [*super()._phases_of_head(), self._at_head + {"gathered": buffer}]

    def _in_head_backward(self) -> Tally:
        return self._in_loss()

    def _in_head_reduction(self) -> Tally:
        still_live = np.maximum(0, self._live - self._head)
        reducing = self._reduction_of(self._stage.head)
        return self._in_backward + Tally(gathered=still_live, buffers=reducing)

    def _reduction_of(self, elements: Column) -> Column:
        """Return what the gradient of a matrix at either end takes until it has been stored."""
        gradient = self._gradient_of(elements)
        scattering = self._scattering_bytes(gradient)
        # Its norm is taken before it leaves for the host.
        norm = when(~self._steps_on_device, self._norm_bytes(elements))
        return gradient + np.maximum(scattering, norm)

    def _scattering_bytes(self, gradient_bytes: Column) -> Column:
        """Return what ZeRO-3 holds beside these gradients while it sends them."""
        layouts = self._layouts
        quantising = layouts.sharding.quantising_bytes * gradient_bytes / layouts.compute_bytes
        return self._if_gathered(np.maximum(self._gloo_copy_of(gradient_bytes), quantising))

    def _norm_bytes(self, elements: Column) -> Column:
        """Return the size of the fp64 copy in which a rank takes the norm of its part of a matrix.

        ZeRO-3 splits each tensor. The others split all the tensors laid end to end.
        """
        layouts = self._layouts
        if layouts.frozen:
            return 0.0
        end_to_end = np.minimum(elements, self._stage.trained.sharded(layouts))
        return FP64_BYTES * np.where(layouts.zero == 3, elements / layouts.shards, end_to_end)

    @cached_property
    def _waiting(self) -> Column:
        """The head's gradient of a tied matrix, which waits for the embedding's."""
        return when(self._stage.tied, self._gradient_of(self._stage.head))

    def _in_last_layer(self) -> Tally:
        return self._in_backward + Tally(gathered=self._live, buffers=self._waiting)

    def _in_first_layer(self) -> Tally:
        layer = np.minimum(self._live, self._stage.largest_layer_bytes)
        return self._at_the_end + Tally(gathered=self._embedding + layer, buffers=self._waiting)

    @cached_property
    def _at_the_end(self) -> Tally:
        """The gradients and the buckets once backward has been through the layers."""
        held = self._in_backward
        gradients = np.where(self._layouts.zero == 1, self._all_gradients, held["gradients"])
        return Tally(held, gradients=gradients)

    def _layer_reduction_bytes(self) -> Column:
        # A matrix that is too large for the bucket is reduced only once the next one arrives.
        layouts, matrix = self._layouts, self._gradient_of(self._stage.largest_matrix)
        reduced = np.maximum(self._flattened_bucket, matrix)
        scattering = self._scattering_bytes(reduced)
        return matrix + when(layouts.zero >= 2, reduced + scattering)

    def _in_embedding(self) -> list[Tally]:
        gradient = self._gradient_of(self._stage.embedding)
        # A tied matrix has a gradient from each end, and then their sum.
        building = np.where(self._stage.tied, 3 * gradient, gradient)
        buffers = np.maximum(building, self._reduction_of(self._stage.embedding))
        return [self._at_the_end + Tally(gathered=self._embedding, buffers=buffers)]
