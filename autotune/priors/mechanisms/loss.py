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


class Loss:
    """A loss whose fused form writes the logits' gradient over the logits."""

    def __init__(self, layouts: "Layouts") -> None:
        self._layouts = layouts

    @cached_property
    def bytes_per_logit(self) -> Column:
        """The most that the loss holds at once, for each logit of a micro-batch."""
        fused = self._layouts.fused_loss
        return np.where(fused, self._fused_bytes_per_logit(), self._unfused_bytes_per_logit())

    def _fused_bytes_per_logit(self) -> Column:
        return self._layouts.compute_bytes

    def _unfused_bytes_per_logit(self) -> Column:
        layouts = self._layouts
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

    def _unfused_traffic_bytes(self) -> int:
        in_place = self._layouts.problem.framework.in_place_loss
        return IN_PLACE_TRAFFIC_BYTES if in_place else UNFUSED_TRAFFIC_BYTES

    def _softmax_cost(self, traffic_bytes: Column, memory_bytes_per_s: float) -> Tally:
        logits = self._layouts.tokens * self._layouts.vocab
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


LOSS_KERNELS = {"overwrite": Loss, "chunked": ChunkedLoss, "chunked_backward": ChunkedBackwardLoss}
