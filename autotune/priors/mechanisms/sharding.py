"""`framework.sharding`: when weights are gathered and gradients reduced, and what that holds."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from autotune.frameworks.deepspeed.sizes import written_sizes
from autotune.priors.columns import Column, when
from autotune.workload.shard import FP32_BYTES

if TYPE_CHECKING:
    from autotune.priors.layouts import Layouts
    from autotune.priors.stages import Stage


class Sharding:
    """Textbook ZeRO, whose units are the embedding, each layer and the head."""

    # A pipeline's whole gradients lie beside their shards.
    keeps_shards_beside_whole_gradients = True
    # Forward copies a layer's weights out of their gather while the previous layer's are there.
    copies_out_of_gathers = False
    # A unit's gradients, and then their shards, are allocated only as its backward produces them.
    allocates_gradients_late = False
    # ZeRO++ has a kernel for each of its steps, where the built-in trainer has torch's operators.
    fuses_quantisation = True

    def __init__(self, layouts: "Layouts") -> None:
        self._layouts = layouts

    @cached_property
    def casts(self) -> Column:
        """Whether the parameters are the master weights, and a step makes its own copy of them."""
        layouts = self._layouts
        offloads_state = layouts.offloads("optimizer") | layouts.offloads("parameters")
        return layouts.problem.framework.casts_weights & ~offloads_state

    @cached_property
    def keeps_frozen_dtype(self) -> Column:
        """Whether frozen weights are stored as they were loaded."""
        return np.True_

    @cached_property
    def stores_shards(self) -> Column:
        """Whether a rank stores only its shard of the weights."""
        return self._layouts.zero >= np.where(self.casts, 2, 3)

    @cached_property
    def copies_trained_weights(self) -> Column:
        """Whether a step computes on a copy, in order to gather, cast or reduce."""
        layouts = self._layouts
        lowers_precision = layouts.has_master_weights & (layouts.compute_bytes == 2)
        return self.casts & ((layouts.zero >= 2) | lowers_precision | self._wraps_replicas())

    def _wraps_replicas(self) -> Column:
        layouts = self._layouts
        return layouts.has_master_weights & (layouts.problem.cluster.devices > layouts.pp)

    @cached_property
    def copies_every_weight(self) -> Column:
        """Whether frozen weights are copied too. They need no cast, so only to be gathered."""
        layouts = self._layouts
        gathers = (self.stores_shards & (layouts.shards > 1)) | layouts.offloads("parameters")
        return gathers if layouts.frozen else gathers | self.copies_trained_weights

    @cached_property
    def works_in_units(self) -> Column:
        """Whether collectives go unit by unit, and not in buckets of a flat buffer."""
        return self.copies_trained_weights | (self._layouts.zero >= 2)

    @cached_property
    def gathers_each_pass(self) -> Column:
        """Whether forward and backward each fetch the weights.

        A pipeline gathers them once a step and keeps them, whatever the ZeRO stage.
        """
        layouts = self._layouts
        return (self._frees_copies() & (layouts.pp == 1)) | layouts.offloads("parameters")

    def _frees_copies(self) -> Column:
        return self._layouts.zero == 3

    @cached_property
    def reduces_each_micro_batch(self) -> Column:
        """Whether gradients are reduced after every micro-batch, and not once a step."""
        layouts = self._layouts
        scatters = (layouts.zero >= 2) & (layouts.pp == 1) & ~self.defers_reduction
        return scatters | layouts.offloads_per_tensor

    @cached_property
    def defers_reduction(self) -> Column:
        """Whether `no_sync` keeps whole gradients until the step's last micro-batch."""
        layouts = self._layouts
        skips_sync = layouts.recipes.have("sync_each_batch", False)
        if not np.any(skips_sync):
            return np.False_
        return skips_sync & (layouts.zero >= 2) & (layouts.pp == 1) & (layouts.micro_batches > 1)

    @cached_property
    def reduced_bytes(self) -> Column:
        """The size of one gradient as it travels between ranks."""
        return self._layouts.grad_bytes

    @cached_property
    def quantises(self) -> Column:
        """Whether weights and gradients travel in the blocks of ZeRO++."""
        return self._layouts.recipes.have("collective_dtype", "int8")

    @cached_property
    def casts_for_quantiser(self) -> Column:
        """Whether ZeRO++ copies a gradient first. DeepSpeed's kernels read only fp16."""
        if self.fuses_quantisation:
            return ~self._layouts.recipes.have("precision", "fp16")
        return self.reduced_bytes > 2

    @cached_property
    def quantising_bytes(self) -> Column:
        """What ZeRO++ holds for each element of the gradient that it is exchanging."""
        if self._layouts.problem.cluster.nodes == 1:
            return 0.0
        copy_bytes = when(self.casts_for_quantiser, 2)
        # Beside that lie 4 bits sent and 4 received, or else the scaled values in fp32.
        return when(self.quantises, copy_bytes + (1 if self.fuses_quantisation else FP32_BYTES))

    @cached_property
    def sums_late(self) -> Column:
        """Whether ZeRO-1 all-reduces the whole gradient, and only once backward is over."""
        return (self._layouts.zero == 1) & self._layouts.problem.framework.late_zero1_sum

    @cached_property
    def leaves_unwrapped(self) -> Column:
        """Whether autograd works on the stored weights themselves, alone or under DDP."""
        layouts = self._layouts
        is_alone = layouts.problem.cluster.devices == 1
        if not (is_alone and layouts.problem.framework.model_code == "transformers"):
            return np.False_
        return layouts.recipes.have("offload", "none")

    @cached_property
    def autocasts(self) -> Column:
        """Whether operators see the trained weights in fp32, and cast them and their inputs."""
        layouts = self._layouts
        return layouts.has_master_weights & (layouts.frozen | (layouts.zero < 2))

    @cached_property
    def frees_gradients(self) -> Column:
        """Whether gradients are freed after a step, as in torch, and have no lasting buffer."""
        return self.casts | ~self._layouts.has_master_weights

    def lasting_buffer_bytes(self, stage: "Stage", gradient_bytes: Column) -> Column:
        """Return what it allocates once beside the state, given the stored gradients' size."""
        return 0.0

    def embedding_copy_bytes(self, stage: "Stage") -> Column:
        """Return the size of the embedding's copy, or of the head's on a stage with only that."""
        return self._end_copy_bytes(stage, np.where(stage.first, stage.embedding, stage.head))

    def head_copy_bytes(self, stage: "Stage") -> Column:
        """Return the size of the head's copy, or of the embedding's on a stage with only that."""
        return self._end_copy_bytes(stage, np.where(stage.last, stage.head, stage.embedding))

    def _end_copy_bytes(self, stage: "Stage", elements: Column) -> Column:
        has_copy = self.copies_every_weight & (stage.first | stage.last)
        return when(has_copy, self._layouts.compute_bytes * elements)

    def embedding_copy_in_layers_bytes(self, stage: "Stage") -> Column:
        """Return how much of the embedding's copy stays while the layers run."""
        return self.embedding_copy_bytes(stage)

    def adapter_copy_bytes(self, stage: "Stage") -> Column:
        """Return the size of the adapters' copy, where the frozen weights need none."""
        return 0.0

    def layer_gradient_elements(self, stage: "Stage", accumulates: Column) -> Column:
        """Return how many elements of new gradients a layer's backward holds at once."""
        return stage.largest_layer


class Fsdp2(Sharding):
    """Torch's `fully_shard`, which also replicates, with one mixed-precision policy for all."""

    # It makes a unit's shard only as it frees the whole gradient.
    keeps_shards_beside_whole_gradients = False
    copies_out_of_gathers = True
    allocates_gradients_late = True
    fuses_quantisation = False

    def _wraps_replicas(self) -> Column:
        return self._layouts.problem.cluster.devices > self._layouts.pp

    def _frees_copies(self) -> Column:
        # On a single rank, weights that are stepped in backward are cast again for each pass.
        layouts = self._layouts
        return (layouts.zero == 3) | (layouts.steps_in_backward & (layouts.peers == 1))

    def embedding_copy_in_layers_bytes(self, stage: "Stage") -> Column:
        # Under ZeRO-3, a matrix that serves only one end is gathered only for that end.
        return when(~self.gathers_each_pass | stage.tied, self.embedding_copy_bytes(stage))

    def adapter_copy_bytes(self, stage: "Stage") -> Column:
        only_adapters = self.copies_trained_weights & ~self.copies_every_weight
        return when(only_adapters, self._layouts.compute_bytes * stage.trained.whole)

    def layer_gradient_elements(self, stage: "Stage", accumulates: Column) -> Column:
        # If nothing is wrapped, each matrix's gradient is in its place before the next is made.
        layouts = self._layouts
        one_by_one = ~self.copies_trained_weights & ~layouts.compiled
        passing = when(accumulates | layouts.steps_in_backward, stage.largest_matrix)
        return np.where(one_by_one, passing, stage.largest_layer)


class BesideDdp(Sharding):
    """A library that only shards. At `zero=0`, torch's DDP replicates the model in its place."""

    @cached_property
    def leaves_unwrapped(self) -> Column:
        layouts = self._layouts
        is_plain = (layouts.zero == 0) & (layouts.tp == 1) & (layouts.pp == 1)
        return self.casts & is_plain

    @cached_property
    def works_in_units(self) -> Column:
        return self._layouts.zero >= 2

    @cached_property
    def reduced_bytes(self) -> Column:
        # These libraries reduce in the format that computes, whatever they add up in.
        layouts = self._layouts
        return np.where(layouts.zero == 0, layouts.grad_bytes, layouts.compute_bytes)

    def lasting_buffer_bytes(self, stage: "Stage", gradient_bytes: Column) -> Column:
        # DDP's buckets are a second copy of all the gradients.
        return when(self.leaves_unwrapped & (self._layouts.peers > 1), gradient_bytes)


class Fsdp1(BesideDdp):
    """Torch's `FullyShardedDataParallel`."""

    @cached_property
    def casts(self) -> Column:
        # It does so in any framework that it is brought into.
        layouts = self._layouts
        return ~(layouts.offloads("optimizer") | layouts.offloads("parameters"))


class AccelerateFsdp2(BesideDdp):
    """Torch's `fully_shard`, as Accelerate applies it to a model of transformers."""

    @cached_property
    def autocasts(self) -> Column:
        # It gathers the adapters in 16 bits too.
        return self._layouts.has_master_weights & (self._layouts.zero < 2)


class DeepSpeed(BesideDdp):
    """DeepSpeed's ZeRO. It computes on 16-bit weights, and steps its own fp32 partition."""

    @cached_property
    def casts(self) -> Column:
        layouts = self._layouts
        is_ddp = (layouts.zero == 0) & ~layouts.offloads("optimizer")
        return layouts.problem.framework.casts_weights & is_ddp

    @cached_property
    def keeps_frozen_dtype(self) -> Column:
        return self.casts  # Its engine casts the whole model to the run's precision.

    @cached_property
    def defers_reduction(self) -> Column:
        return np.False_  # ZeRO-2 and ZeRO-3 have no `no_sync`.

    @cached_property
    def autocasts(self) -> Column:
        # Only ZeRO-3 leaves the adapters in fp32.
        layouts = self._layouts
        keeps_fp32 = (layouts.zero == 0) | (layouts.frozen & (layouts.zero == 3))
        return layouts.has_master_weights & keeps_fp32

    @cached_property
    def frees_gradients(self) -> Column:
        layouts = self._layouts
        has_bf16_optimizer = (layouts.zero == 1) & (layouts.grad_bytes > layouts.compute_bytes)
        has_buffer = (layouts.zero == 3) | has_bf16_optimizer
        return np.where(layouts.zero == 0, super().frees_gradients, ~has_buffer)

    def lasting_buffer_bytes(self, stage: "Stage", gradient_bytes: Column) -> Column:
        layouts = self._layouts
        trained, is_offloaded = stage.trained, layouts.offloads("optimizer")
        bucket = written_sizes(layouts.problem)["reduce_bucket_size"] * layouts.compute_bytes
        # ZeRO-1 and ZeRO-2 step a separate fp32 partition even of fp32 weights.
        is_fp32 = layouts.compute_bytes == FP32_BYTES
        before_stage_3 = when(is_fp32 & ~is_offloaded, FP32_BYTES * trained.sharded(layouts))
        if layouts.frozen:
            # They compute on a 16-bit copy of the adapters, while ZeRO-3 adds up their gradients
            # in fp32.
            before_stage_3 += when(~is_fp32, layouts.compute_bytes * trained.whole)
            bucket += gradient_bytes * (FP32_BYTES / layouts.grad_bytes - 1)
        else:
            # Gradients on the host return through one buffer to be added up.
            largest = np.maximum(stage.larger_end, stage.largest_matrix)
            before_stage_3 += when(is_offloaded, layouts.compute_bytes * largest)
        sharded = np.where(layouts.zero == 3, bucket, before_stage_3)
        return np.where(
            layouts.zero == 0, super().lasting_buffer_bytes(stage, gradient_bytes), sharded
        )


SHARDINGS = {
    "generic": Sharding,
    "flat_buffers": Sharding,
    "fsdp1": Fsdp1,
    "fsdp2": Fsdp2,
    "deepspeed": DeepSpeed,
}


def sharding_of(layouts: "Layouts") -> Sharding:
    """Return the library that the recipes name, or else the framework's own."""
    name = layouts.sharding_library
    if name == "fsdp2" and layouts.problem.framework.model_code == "transformers":
        return AccelerateFsdp2(layouts)
    return SHARDINGS[name](layouts)
