"""What a rank keeps of its parameters: weights, gradients and optimizer state."""

from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.matrix_optimizers import mean_matrix
from autotune.priors.matrix_owners import padding, stepped_in_matrices
from autotune.priors.optimizer_state import host_share, moment_bytes, saved_master_bytes
from autotune.priors.stages import Parameters, Stage
from autotune.schema.recipe import MATRIX_OPTIMIZERS
from autotune.schema.strategies import GALORE_RANK_SHARE
from autotune.workload.shard import FP32_BYTES

ADAMW_MOMENTS = 2
# The values of state for each element of a layer's matrices. All other weights have AdamW's.
MOMENTS = {
    "adamw": ADAMW_MOMENTS,
    "adamw8bit": ADAMW_MOMENTS,
    "galore": ADAMW_MOMENTS * GALORE_RANK_SHARE,
    "galore8bit": ADAMW_MOMENTS * GALORE_RANK_SHARE,
    "muon": 1,
}
# For each element of the matrix that is being stepped: GaLore's Gram matrix and its vectors, or
# the terms of Muon's Newton-Schulz iteration.
SCRATCH_BYTES = {"galore": 4, "galore8bit": 4, "muon": 9}
HOST_STAGING = 1.15  # for the pinned buffers beside offloaded state
ADAMW_STATE_BYTES = 16  # a master weight, its gradient and two moments


class State:
    """One stage's state, in bytes on one rank.

    Frameworks like FSDP store the master weights and cast them. The others store both.
    """

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._layouts = layouts = stage.layouts
        self._sharding = layouts.sharding
        is_mixed = layouts.has_master_weights & (layouts.compute_bytes < FP32_BYTES)
        self._master_bytes = when(is_mixed, FP32_BYTES)
        self._stores_only_master = is_mixed & self._sharding.casts & (not layouts.frozen)
        self._host_share = host_share(layouts)
        self._device_share = 1 - self._host_share

    @cached_property
    def weights(self) -> Column:
        """The weights that stay on the device."""
        stays = ~self._layouts.offloads("parameters")
        return when(stays, self._stored_weights - self._streamed_by_technique)

    @cached_property
    def _streamed_by_technique(self) -> Column:
        """The layers that a plug-in's technique keeps on the host."""
        if self._stage.cost.resident_layers is None:
            return 0.0
        return self._stored_weights * self._stage.share_in_layers

    @cached_property
    def _stored_weights(self) -> Column:
        stage = self._stage
        count = self._held(stage.parameters, self._sharding.stores_shards)
        is_fp32 = self._stores_only_master | self._layouts.stores_frozen_in_fp32
        element_bytes = np.where(is_fp32, FP32_BYTES, stage.bytes_per_weight)
        # DeepSpeed's second copy lasts, and FSDP's does not.
        second_copy = when(~self._sharding.casts, self._second_copy)
        return count * element_bytes + self._upcast + self._adapters + second_copy

    @cached_property
    def _upcast(self) -> Column:
        """What fp32 adds to the weights that QLoRA does not quantise."""
        layouts, stage = self._layouts, self._stage
        if not layouts.problem.kbit_upcast:
            return 0.0
        unquantised = Parameters(dense=stage.outside_layers, experts=0.0)
        count = self._held(unquantised, self._sharding.stores_shards)
        return count * (FP32_BYTES - layouts.compute_bytes)

    @cached_property
    def frozen_casts(self) -> Column:
        """Autocast's copies of frozen fp32 matrices. Backward needs them, unless it recomputes."""
        layouts, stage = self._layouts, self._stage
        if not np.any(layouts.autocasts_frozen):
            return 0.0
        in_layers = stage.total(lambda layer: layer.cast_parameters)
        saved = layouts.by_recompute(none=in_layers, full=0.0)
        in_one_layer = stage.largest(lambda layer: layer.cast_parameters)
        elements = np.maximum(saved + stage.head, in_one_layer)
        return when(layouts.autocasts_frozen, elements * layouts.compute_bytes)

    @cached_property
    def _adapters(self) -> Column:
        """The adapters' weights, unless they are master weights and count with the optimizer."""
        if not self._layouts.frozen:
            return 0.0
        count = self._held(self._stage.trained, self._sharding.stores_shards)
        return when(self._master_bytes == 0, count * self._layouts.compute_bytes)

    @cached_property
    def _second_copy(self) -> Column:
        layouts, stage = self._layouts, self._stage
        if not np.any(layouts.second_shards):
            return 0.0
        ranks = np.maximum(1, layouts.second_shards)
        dense, experts = stage.parameters
        count = dense / ranks + experts / layouts.among_expert_peers(ranks)
        return when(layouts.second_shards > 0, count * stage.bytes_per_weight)

    @cached_property
    def passing_second_copy(self) -> Column:
        """The second copy that FSDP makes in forward and frees in backward. The head has none."""
        stage = self._stage
        head_share = stage.head / np.maximum(stage.head, stage.parameters.whole)
        return when(self._sharding.casts, self._second_copy * (1 - head_share))

    @cached_property
    def bytes_per_gradient(self) -> Column:
        """The size of one stored gradient."""
        return np.where(self._stores_only_master, FP32_BYTES, self._layouts.grad_bytes)

    @cached_property
    def gradients(self) -> Column:
        """The gradients that are on the device once backward is over."""
        layouts, trained = self._layouts, self._stage.trained
        if not self._stage.cost.has_backward:
            return 0.0
        count = self._held(trained, layouts.zero >= 2)
        # A pipeline adds up whole gradients until the end of the step.
        adds_up_whole = (layouts.zero >= 2) & (layouts.pp > 1) & (layouts.shards > 1)
        beside_whole = count if self._sharding.keeps_shards_beside_whole_gradients else 0
        count = np.where(adds_up_whole, trained.whole + beside_whole, count)

        element_bytes = self.bytes_per_gradient
        if layouts.problem.framework.keeps_16_bit_gradients:
            element_bytes = element_bytes + when(element_bytes == FP32_BYTES, 2)
        # A flat buffer stays whole on the device, wherever the optimizer is.
        share = np.where(layouts.accumulates_in_flat_buffer, 1, self._device_share)
        return when(~layouts.steps_in_backward, share * count * element_bytes)

    @cached_property
    def frees_gradients(self) -> Column:
        """Whether gradients are freed after a step, as in torch, and have no lasting buffer."""
        return self._sharding.frees_gradients

    @cached_property
    def buffers(self) -> Column:
        """What the sharding library allocates once, such as DDP's buckets or Muon's padding."""
        layouts = self._layouts
        padding_bytes = padding(self._stage).whole * (layouts.compute_bytes + layouts.grad_bytes)
        return self._sharding.lasting_buffer_bytes(self._stage, self.gradients) + padding_bytes

    @cached_property
    def optimizer(self) -> Column:
        """The optimizer's state on the device, with any separate master weights."""
        layouts = self._layouts
        # With no master weights, the optimizer steps its own copy of those that are on the host.
        needs_a_copy = layouts.offloads("parameters") & (self._master_bytes == 0)
        copy_bytes = when(needs_a_copy, sum(self._stepped) * layouts.compute_bytes)
        return self._device_share * (self._optimizer_state + copy_bytes)

    @cached_property
    def _stepped(self) -> tuple[Column, Column]:
        """The parameters that this rank steps as whole matrices, and those that AdamW steps."""
        layouts, stage = self._layouts, self._stage
        count = self._held(stage.trained, layouts.zero >= 1)
        has_matrix_optimizer = layouts.recipes.have("optimizer", *MATRIX_OPTIMIZERS)
        in_matrices = when(has_matrix_optimizer, count * stage.share_in_layers)
        others = count - in_matrices
        if not layouts.frozen:
            # Beside FSDP, ZeRO-1 deals out whole tensors, so one rank steps a whole embedding.
            end = np.maximum(when(stage.first, stage.embedding), when(stage.last, stage.head))
            deals_tensors = self._sharding.casts & (layouts.zero == 1)
            others = np.maximum(others, when(deals_tensors, end))
        return stepped_in_matrices(stage, in_matrices), others

    @cached_property
    def _bytes_per_value(self) -> Column:
        return np.where(self._layouts.has_master_weights, FP32_BYTES, 2)

    @cached_property
    def _bytes_per_moment(self) -> Column:
        is_8_bit = self._layouts.recipes.have("optimizer", "adamw8bit", "galore8bit")
        return np.where(is_8_bit, 1, np.minimum(self._bytes_per_value, moment_bytes(self._layouts)))

    @cached_property
    def _optimizer_state(self) -> Column:
        recipes = self._layouts.recipes
        in_matrices, others = self._stepped
        moments = in_matrices * recipes.map("optimizer", MOMENTS.get) + others * ADAMW_MOMENTS
        # GaLore's basis has `rank` values for each row of a matrix's shorter side.
        basis_share = GALORE_RANK_SHARE * mean_matrix(self._layouts.problem.workload.stack).aspect
        basis = when(recipes.have("optimizer", "galore", "galore8bit"), in_matrices * basis_share)
        own_bytes = moments * self._bytes_per_moment + basis * self._bytes_per_value
        if self._stage.cost.optimizer_bytes_per_weight is not None:
            own_bytes = (in_matrices + others) * self._stage.cost.optimizer_bytes_per_weight
        master_weights = when(~self._stores_only_master, in_matrices + others)
        return own_bytes + master_weights * (self._master_bytes - saved_master_bytes(self._layouts))

    @cached_property
    def step_scratch(self) -> Column:
        """What an optimizer that is not fused holds while it steps: one more copy of a moment."""
        if self._layouts.problem.framework.fused_optimizer:
            return 0.0
        elements = sum(self._stepped)
        if self._layouts.on_cpu:  # Torch steps one tensor at a time there, in two operators.
            elements = np.minimum(elements, when(not self._layouts.frozen, 2 * self.largest_tensor))
        return self._device_share * elements * self._bytes_per_moment

    @cached_property
    def largest_tensor(self) -> Column:
        """The size of the largest weight, which may be a table of positions."""
        stage, embedding = self._stage, self._layouts.problem.workload.stack.embedding
        at_the_ends = np.maximum(stage.larger_end, embedding.other_parameters)
        return np.maximum(at_the_ends, stage.largest_matrix)

    @cached_property
    def matrix_scratch(self) -> Column:
        """What GaLore or Muon holds while it steps the largest matrix."""
        recipes = self._layouts.recipes
        element_bytes = recipes.map("optimizer", lambda name: SCRATCH_BYTES.get(name, 0))
        return self._stage.largest_matrix * element_bytes

    @cached_property
    def _offloaded(self) -> Column:
        layouts = self._layouts
        streams_weights = layouts.offloads("parameters")
        # The host steps the master weights, or else a copy of those that it does not have already.
        own_copy_bytes = when((self._master_bytes == 0) & ~streams_weights, layouts.compute_bytes)
        gradient_bytes = when(~layouts.steps_in_backward, self.bytes_per_gradient)
        for_the_step = self._optimizer_state + sum(self._stepped) * (
            own_copy_bytes + gradient_bytes
        )
        streamed = when(streams_weights, self._stored_weights)
        return streamed + self._host_share * for_the_step

    @cached_property
    def disk(self) -> Column:
        """The state that is offloaded to the disk."""
        return when(self._layouts.offloads("disk"), self._offloaded)

    @cached_property
    def host(self) -> Column:
        """The state that is offloaded to the host's memory, or is on its way to the disk."""
        layouts, stage = self._layouts, self._stage
        largest_tensor = np.maximum(stage.larger_end, stage.largest_matrix)
        in_transit = np.where(layouts.offloads_per_tensor, largest_tensor, 4 * stage.largest_layer)
        in_transit_bytes = np.minimum(self._offloaded, ADAMW_STATE_BYTES * in_transit)
        in_memory = np.where(layouts.offloads("disk"), in_transit_bytes, self._offloaded)
        return HOST_STAGING * in_memory + self._streamed_by_technique

    def _held(self, parameters: Parameters, is_sharded: Column) -> Column:
        return np.where(is_sharded, parameters.sharded(self._layouts), parameters.whole)
