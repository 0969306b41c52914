"""What a step spends on gathering weights, and on adding up and reducing gradients."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.matrix_owners import has_compact_buffers, padding
from autotune.priors.network import Group
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Parameters, Stage
from autotune.priors.time.zeropp import BYTES_PER_GATHERED_WEIGHT, ZeroPlusPlus
from autotune.workload.shard import FP32_BYTES

BUCKET_BYTES = 160e6  # of gradients, where they are not reduced unit by unit


class ShardGroup(NamedTuple):
    """The ranks that share one sharded copy of the dense weights, or of the experts."""

    group: Group
    shards: Column
    peers: Column


class DataParallel:
    """The data-parallel work of one stage in a whole step, before any overlap."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._layouts = layouts = stage.layouts
        self._sharding = layouts.sharding
        self._rates = rates = achieved_rates(stage.cluster)
        self.dense_group = Group(rates, layouts.shards, layouts.tp)
        # They are in the order of `Parameters`. A dense model lacks the second.
        self._groups = [ShardGroup(self.dense_group, layouts.shards, layouts.peers)]
        if layouts.problem.model.experts:
            experts = Group(rates, layouts.expert_shards, layouts.ep * layouts.expert_tp)
            self._groups.append(ShardGroup(experts, layouts.expert_shards, layouts.expert_peers))
        self._zeropp = ZeroPlusPlus(stage) if np.any(self._sharding.quantises) else None

    @cached_property
    def gathers(self) -> Column:
        """How often a step gathers the weights."""
        layouts = self._layouts
        if_kept = layouts.pipeline_runtime.gathers_per_step(layouts)
        passes = layouts.problem.workload.passes
        each_micro_batch = sum(2 if one_pass.has_backward else 1 for one_pass in passes)
        if_freed = each_micro_batch * layouts.micro_batches
        return np.where(self._sharding.gathers_each_pass, if_freed, if_kept)

    @cached_property
    def reductions(self) -> Column:
        """How often a step reduces the gradients."""
        return np.where(self._sharding.reduces_each_micro_batch, self._layouts.micro_batches, 1)

    def copying_s(self) -> Column:
        """Return the device's time for adding up gradients and filling the collectives' buffers."""
        layouts, stage, sharding = self._layouts, self._stage, self._sharding
        # It reads the new gradient, and reads and writes the sum or the buffer.
        gradient_bytes = layouts.compute_bytes + 2 * layouts.grad_bytes
        # A fused matmul adds a gradient up as it computes it, mostly hidden by its arithmetic.
        is_fused = layouts.problem.framework.fused_elementwise
        adding_bytes = layouts.grad_bytes / 2 if is_fused else gradient_bytes
        adding = when(~sharding.reduces_each_micro_batch, layouts.micro_batches * adding_bytes)
        reducing = when(sharding.works_in_units, self.reductions * gradient_bytes)
        gathering = when(sharding.copies_every_weight, self.gathers * 2 * stage.bytes_per_weight)
        moved_bytes = stage.trained.whole * (adding + reducing) + stage.parameters.whole * gathering
        if self._zeropp is not None:
            quantising_bytes = self._zeropp.moved_bytes(self.gathers, self.reductions)
            moved_bytes = moved_bytes + when(sharding.quantises, quantising_bytes)
        return moved_bytes / self._rates.memory_bytes_per_s

    def collectives_s(self) -> Column:
        """Return the time of all the step's gathers and reductions."""
        total_s = self._gathers_s()
        bytes_per_gradient = self._sharding.reduced_bytes
        if self._zeropp is not None:
            quantises = self._sharding.quantises
            exchanges_s = self.reductions * self._zeropp.exchange_s(self._calls)
            total_s = total_s + when(quantises, exchanges_s)
            share = self._zeropp.quantised_gradients / np.maximum(1, self._stage.trained.whole)
            bytes_per_gradient = bytes_per_gradient * np.maximum(0, 1 - when(quantises, share))
        for shard_group, trained in zip(self._groups, self._sent, strict=False):
            total_s = total_s + self._reductions_s(shard_group, trained * bytes_per_gradient)
        return total_s

    @cached_property
    def _sent(self) -> Parameters:
        """The trained parameters, with any padding that travels in their buffers."""
        trained, padded_by = self._stage.trained, padding(self._stage)
        return Parameters(trained.dense + padded_by.dense, trained.experts + padded_by.experts)

    @cached_property
    def _calls(self) -> Column:
        """The collectives that one gather or reduction of the whole stage takes."""
        layouts, stage = self._layouts, self._stage
        buckets = np.ceil(stage.trained.whole * layouts.grad_bytes / BUCKET_BYTES)
        # The embedding and the head are units too.
        calls = np.where(self._sharding.works_in_units, stage.layers + 2, buckets)
        tensors = stage.total(lambda layer: layer.tensors)
        return np.where(layouts.offloads_per_tensor, tensors, calls)

    def _reductions_s(self, shard_group: ShardGroup, size_bytes: Column) -> Column:
        layouts, sharding = self._layouts, self._sharding
        group, shards, peers = shard_group
        # FSDP's replicas have no use for a reduce-scatter, and gloo has none of its own.
        replicates = (layouts.zero == 0) | (sharding.copies_trained_weights & (layouts.zero == 1))
        replicates = replicates | has_compact_buffers(layouts)
        all_reduces = replicates | sharding.sums_late | (not self._rates.asynchronous)
        once_s = np.where(
            all_reduces,
            group.all_reduce_s(size_bytes, self._calls),
            group.ring_s(size_bytes, self._calls),
        )
        total_s = self.reductions * once_s
        # Under hybrid sharding, each shard is also summed over its replicas, once a step.
        replicas = peers / shards
        if np.any(replicas > 1):
            stride = layouts.problem.cluster.devices / layouts.pp / replicas
            across = Group(self._rates, np.maximum(1, replicas), stride)
            total_s = total_s + across.all_reduce_s(size_bytes / shards, self._calls)
        return total_s

    def _gathers_s(self) -> Column:
        layouts, sizes = self._layouts, self._gathered_bytes()
        once_s = sum(
            shard_group.group.ring_s(size_bytes, self._calls)
            for shard_group, size_bytes in zip(self._groups, sizes, strict=False)
        )
        total_s = when(layouts.zero > 0, self.gathers * once_s)
        if not np.any(layouts.second_shards):
            return total_s
        # Backward gathers from the second copy, which lies on fewer ranks.
        ranks = np.maximum(1, layouts.second_shards)
        dense = Group(self._rates, ranks, layouts.tp)
        experts = Group(
            self._rates, layouts.among_expert_peers(ranks), layouts.ep * layouts.expert_tp
        )
        nearby_s = dense.ring_s(sizes.dense, self._calls) + experts.ring_s(
            sizes.experts, self._calls
        )
        uses_second_copy = (layouts.second_shards > 0) & self._sharding.gathers_each_pass
        return np.where(uses_second_copy, self.gathers / 2 * (once_s + nearby_s), total_s)

    def _gathered_bytes(self) -> Parameters:
        """Return the size of one gather: all sharded weights, or else those that were stepped."""
        layouts, stage, sharding = self._layouts, self._stage, self._sharding
        steps_master = sharding.copies_trained_weights & layouts.has_master_weights
        stepped_bytes = np.where(
            steps_master & (layouts.zero == 1), FP32_BYTES, layouts.compute_bytes
        )
        # An MX format needs its weights in both orientations, so it gathers as many bytes.
        recipes = layouts.recipes
        in_fp8 = recipes.have("fp8_param_gather", True) & recipes.have("precision", "fp8")
        width = np.where(in_fp8, 0.5, 1)
        if self._zeropp is not None:
            in_int8 = BYTES_PER_GATHERED_WEIGHT / layouts.compute_bytes
            width = np.where(sharding.quantises, in_int8, width)
        sizes = (
            np.where(
                sharding.stores_shards, every * stage.bytes_per_weight, trained * stepped_bytes
            )
            for every, trained in zip(stage.parameters, self._sent, strict=True)
        )
        return Parameters(*(width * size_bytes for size_bytes in sizes))
