"""`framework.loss_kernel`: what the cross-entropy holds and moves, fused or not."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.schema.strategies import FEWEST_LOSS_CHUNKS, MOST_TOKENS_OF_A_LOSS_CHUNK
from autotune.workload.shard import FP32_BYTES

if TYPE_CHECKING:
    from autotune.priors.layouts import Layouts

OPERATORS = 60.0
OPERATORS_PER_CHUNK = 20
# What is read and written for one logit: the casts, the softmax and their gradients.
FUSED_TRAFFIC_BYTES = 12
IN_PLACE_TRAFFIC_BYTES = 32
UNFUSED_TRAFFIC_BYTES = 44
CHUNKS_OF_A_CHUNKED_BACKWARD = 8
# TRL makes the logits in tiles of so many tokens and so much of the vocabulary.
TILE_TOKENS, TILE_VOCAB = 4096, 32768
OPERATORS_PER_TILE = 10
# Without Triton, it holds this much of fp32 temporaries and masks for each logit of a tile.
EAGER_TILE_BYTES = 29
EAGER_TILE_GRADIENT_BYTES = 29
# The share of a loss's traffic and operators that belongs to its forward pass.
FORWARD_SHARE = 0.5


class Loss:
    """A loss whose fused form writes the logits' gradient over the logits."""

    def __init__(self, layouts: "Layouts") -> None:
        self._layouts = layouts

    @cached_property
    def token_share(self) -> Column:
        """The share of a micro-batch's tokens that get logits."""
        return self._layouts.problem.workload.head_share

    @cached_property
    def tokens(self) -> Column:
        """The tokens of a micro-batch that get logits."""
        return self._layouts.tokens * self.token_share

    @cached_property
    def bytes_per_logit(self) -> Column:
        """The most that the loss holds at once, for each logit of a micro-batch."""
        fused = self._layouts.fused_loss
        return np.where(fused, self._fused_bytes_per_logit(), self._unfused_bytes_per_logit())

    def _fused_bytes_per_logit(self) -> Column:
        return self._layouts.compute_bytes

    def _unfused_bytes_per_logit(self) -> Column:
        layouts = self._layouts
        measured = layouts.problem.workload.stack.head.measured_bytes_per_logit
        if measured and layouts.shard.transformers_code:
            return measured.of(layouts.shard)
        if layouts.problem.framework.in_place_loss:
            return FP32_BYTES + layouts.compute_bytes
        # It holds the log-probabilities, their gradient and the logits' gradient.
        # DTensor's parallel loss has a fourth tensor.
        return FP32_BYTES * np.where(layouts.sharding.casts & (layouts.tp > 1), 4, 3)

    @cached_property
    def gradient_bytes_per_logit(self) -> Column:
        """What the head's backward holds of the logits' gradient, for each logit."""
        return self._layouts.compute_bytes

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        """Return the seconds and operators of one micro-batch, beside the head's own matmuls."""
        traffic_bytes = np.where(
            self._layouts.fused_loss, FUSED_TRAFFIC_BYTES, self._unfused_traffic_bytes()
        )
        return self._softmax_cost(traffic_bytes, memory_bytes_per_s)

    def forward_cost(self, memory_bytes_per_s: float) -> Tally:
        """Return the same for a pass that has no backward."""
        cost: Tally = self.cost(memory_bytes_per_s, head_forward_s=0.0) * FORWARD_SHARE
        return cost

    def _unfused_traffic_bytes(self) -> int:
        in_place = self._layouts.problem.framework.in_place_loss
        return IN_PLACE_TRAFFIC_BYTES if in_place else UNFUSED_TRAFFIC_BYTES

    def _softmax_cost(self, traffic_bytes: Column, memory_bytes_per_s: float) -> Tally:
        logits = self.tokens * self._layouts.vocab
        return Tally(memory_bound=logits * traffic_bytes / memory_bytes_per_s, operators=OPERATORS)


class ChunkedBackwardLoss(Loss):
    """A loss whose fused form runs the unfused one and its backward on each chunk of the tokens.

    This is torchtitan's `ChunkedLossWrapper`.
    """

    @cached_property
    def _chunks(self) -> Column:
        return CHUNKS_OF_A_CHUNKED_BACKWARD

    def _fused_bytes_per_logit(self) -> Column:
        # A chunk's logits stay until its backward is over.
        return (self._unfused_bytes_per_logit() + self._layouts.compute_bytes) / self._chunks

    @cached_property
    def gradient_bytes_per_logit(self) -> Column:
        return self._layouts.compute_bytes / np.where(self._layouts.fused_loss, self._chunks, 1)

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        layouts = self._layouts
        cost = self._softmax_cost(self._unfused_traffic_bytes(), memory_bytes_per_s)
        if not np.any(layouts.fused_loss):
            return cost
        # Each chunk reads the head's matrix again, and adds to its gradient.
        matrix_bytes = layouts.vocab * layouts.problem.workload.stack.hidden * layouts.compute_bytes
        chunking = Tally(
            memory_bound=2 * self._chunks * matrix_bytes / memory_bytes_per_s,
            operators=OPERATORS_PER_CHUNK * self._chunks,
        )
        return cost + chunking.when(layouts.fused_loss)


class ChunkedLoss(ChunkedBackwardLoss):
    """A loss whose fused form makes the logits in chunks of tokens, and again in backward."""

    @cached_property
    def _chunks(self) -> Column:
        needed = np.ceil(self._layouts.tokens / MOST_TOKENS_OF_A_LOSS_CHUNK)
        return np.maximum(FEWEST_LOSS_CHUNKS, needed)

    def _fused_bytes_per_logit(self) -> Column:
        # A chunk of 16-bit logits has an fp32 copy.
        compute_bytes = self._layouts.compute_bytes
        return (FP32_BYTES + when(compute_bytes < FP32_BYTES, compute_bytes)) / self._chunks

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        recomputed = Tally(recompute=head_forward_s).when(self._layouts.fused_loss)
        return super().cost(memory_bytes_per_s, head_forward_s) + recomputed


class TiledLogProbs(Loss):
    """TRL's fused head, which makes each tile of logits in forward, and again in backward."""

    @cached_property
    def token_share(self) -> Column:
        # Only its Triton path leaves the prompts out.
        layouts = self._layouts
        return np.where(layouts.fused_loss & layouts.on_cpu, 1, layouts.problem.workload.head_share)

    def _fused_bytes_per_logit(self) -> Column:
        return self._tile_bytes(EAGER_TILE_BYTES) / (self.tokens * self._layouts.vocab)

    @cached_property
    def gradient_bytes_per_logit(self) -> Column:
        layouts = self._layouts
        size_bytes = self._tile_bytes(EAGER_TILE_GRADIENT_BYTES)
        if not layouts.frozen:
            # The matrix's gradient is added up in fp32, and then cast unless the weights are fp32.
            is_cast = (layouts.loaded_bytes < FP32_BYTES) | layouts.sharding.stores_shards
            added_bytes = FP32_BYTES - when(~is_cast, layouts.compute_bytes)
            size_bytes += added_bytes * layouts.vocab * layouts.problem.workload.stack.hidden
        fused = size_bytes / (self.tokens * layouts.vocab)
        return np.where(layouts.fused_loss, fused, layouts.compute_bytes)

    def _tile_bytes(self, eager_bytes_per_logit: int) -> Column:
        layouts = self._layouts
        row_bytes = TILE_VOCAB * layouts.compute_bytes
        if layouts.on_cpu:
            row_bytes = row_bytes + np.minimum(layouts.vocab, TILE_VOCAB) * eager_bytes_per_logit
        return np.minimum(self.tokens, TILE_TOKENS) * row_bytes

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        layouts = self._layouts
        tiles = np.ceil(self.tokens / TILE_TOKENS) * np.ceil(layouts.vocab / TILE_VOCAB)
        tiling = Tally(recompute=head_forward_s, operators=OPERATORS_PER_TILE * tiles)
        return super().cost(memory_bytes_per_s, head_forward_s) + tiling.when(layouts.fused_loss)


class DirectLoss(Loss):
    """A loss on a few scores, or a mean squared error. It has no softmax to fuse."""

    @cached_property
    def bytes_per_logit(self) -> Column:
        # The outputs lie beside their targets and their gradient in fp32.
        return self._layouts.compute_bytes + 2 * FP32_BYTES

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        return self._softmax_cost(2 * self.bytes_per_logit, memory_bytes_per_s)


LOSS_KERNELS = {"overwrite": Loss, "chunked": ChunkedLoss, "chunked_backward": ChunkedBackwardLoss}


def loss_of(layouts: "Layouts") -> Loss:
    """Return the loss of the job's task. Only the cross-entropy differs by framework."""
    by_objective = {
        "cross_entropy": LOSS_KERNELS[layouts.problem.framework.loss_kernel],
        "log_probs": TiledLogProbs,
        "direct": DirectLoss,
    }
    return by_objective[layouts.problem.workload.objective](layouts)
