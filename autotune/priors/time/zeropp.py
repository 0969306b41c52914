"""What ZeRO++ sends between the ranks, and what its quantising kernels read and write.

It is legal only where all ranks share one copy of all the weights, so nothing here is split.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.network import Group
from autotune.priors.rates import achieved_rates
from autotune.priors.stages import Stage
from autotune.schema.zeropp import (
    GRADIENT_BITS,
    LARGEST_WEIGHT_BLOCK,
    WEIGHT_BITS,
    bytes_per_value,
    gradient_block,
)

FP16_BYTES = 2
BYTES_PER_GATHERED_WEIGHT = bytes_per_value(WEIGHT_BITS, LARGEST_WEIGHT_BLOCK)

# The bytes that are read and written for one value. DeepSpeed has one kernel for each step.
DEQUANTISING_BYTES = 1 + 2
FUSED_QUANTISING_BYTES = 2 + 1
FUSED_HOP_BYTES = 2 + 0.5 + 0.5  # it quantises to 4 bits, and adds up as it dequantises
# The built-in trainer finds the largest, scales in fp32, rounds, clamps and narrows, in turn.
EAGER_QUANTISING_BYTES = 2 + 6 + 8 + 8 + 5
# It then packs, unpacks, dequantises and adds.
EAGER_HOP_BYTES = EAGER_QUANTISING_BYTES + 5.5 + 5 + DEQUANTISING_BYTES + 6


class ZeroPlusPlus:
    """The costs of one gather and of one reduction of a stage, in the recipes that quantise."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._layouts = layouts = stage.layouts
        self._ranks = layouts.problem.cluster.devices
        self._nodes = layouts.problem.cluster.nodes
        self._ranks_on_a_node = self._ranks // self._nodes
        self._is_fused = layouts.sharding.fuses_quantisation

    @cached_property
    def quantised_gradients(self) -> Column:
        """How many gradients go in blocks. The others take a reduce-scatter."""
        return self._over_quantised_gradients(lambda block: 1)

    @cached_property
    def hop_bytes(self) -> tuple[Column, Column]:
        """The size of a rank's all-to-all inside its node, and of that between the nodes."""
        size_bytes = self._over_quantised_gradients(
            lambda block: bytes_per_value(GRADIENT_BITS, block)
        )
        return size_bytes, size_bytes / self._ranks_on_a_node

    def exchange_s(self, unit_calls: Column) -> Column:
        """Return the time of both hops, given the calls of a collective that goes unit by unit."""
        rates, (inside_bytes, between_bytes) = achieved_rates(self._stage.cluster), self.hop_bytes
        calls = unit_calls
        if self._is_fused:  # DeepSpeed sends each matrix's integers, and then its scales
            calls = 2 * (self._stage.total(lambda layer: len(layer.matrices)) + 2)
        inside = Group(rates, self._ranks_on_a_node)
        between = Group(rates, self._nodes, self._ranks_on_a_node)
        hops_s = inside.all_to_all_s(inside_bytes, calls) + between.all_to_all_s(
            between_bytes, calls
        )
        return when(inside_bytes > 0, hops_s)

    def moved_bytes(self, gathers: Column, reductions: Column) -> Column:
        """Return what the kernels read and write in so many gathers and reductions."""
        layouts = self._layouts
        # Weights are quantised in fp16, so any other format is cast on the way in or out.
        is_fp16 = layouts.recipes.have("precision", "fp16")
        weight_cast = layouts.compute_bytes + FP16_BYTES
        sharding = layouts.sharding
        gradient_cast = when(sharding.casts_for_quantiser, sharding.reduced_bytes + FP16_BYTES)
        if self._is_fused:
            quantising, hop = FUSED_QUANTISING_BYTES, FUSED_HOP_BYTES
            weight_cast = when(~is_fp16, weight_cast)
        else:  # whatever their format, the weights are copied into FSDP's buffer
            quantising, hop = EAGER_QUANTISING_BYTES, EAGER_HOP_BYTES
        per_weight = DEQUANTISING_BYTES + weight_cast + (weight_cast + quantising) / self._ranks
        per_gradient = gradient_cast + hop * (1 + 1 / self._ranks_on_a_node)
        gathering = gathers * per_weight * self._stage.parameters.whole
        return gathering + reductions * per_gradient * self.quantised_gradients

    def _over_quantised_gradients(self, per_value: Callable[[int], float]) -> Column:
        """Return the sum of a figure of the block's size over the gradients that go in blocks."""
        if self._nodes == 1:
            return 0.0
        stage, problem = self._stage, self._layouts.problem

        def of_matrix(rows: int, columns: int) -> float:
            block = gradient_block(rows, columns, self._ranks)
            return 0.0 if block is None else rows * columns * per_value(block)

        hidden = problem.workload.stack.hidden
        if self._layouts.frozen:  # every adapter is taken to have the shape of the query's
            elements = problem.job.lora_rank * hidden
            return stage.trained.whole / elements * of_matrix(problem.job.lora_rank, hidden)
        in_layers = stage.total(
            lambda layer: sum(
                matrix.copies * of_matrix(matrix.outputs, matrix.inputs)
                for matrix in layer.matrices.values()
                if layer.is_trained
            )
        )
        vocabs = (stage.embedding / hidden, when(~stage.tied, stage.head / hidden))
        at_the_ends = np.vectorize(lambda vocab: of_matrix(round(vocab), hidden) if vocab else 0.0)
        return in_layers + sum(at_the_ends(vocab) for vocab in vocabs)
