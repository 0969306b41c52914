"""Each kernel of the cross-entropy: what it holds, and what it reads and writes."""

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
# Torch's loss holds the log-probabilities, their gradient and the logits' gradient.
TORCH_COPIES = 3
CHUNKS_OF_A_CHUNKED_BACKWARD = 8
# TRL makes the logits in tiles of so many tokens and so much of the vocabulary.
TILE_TOKENS, TILE_VOCAB = 4096, 32768
OPERATORS_PER_TILE = 10
# Without Triton, it holds this much of fp32 temporaries and masks for each logit of a tile.
EAGER_TILE_BYTES = 29


class LossKernel:
    """A kernel's sizes are for each logit that the rank's part of the head computes."""

    traffic_bytes: float
    """What is read and written for one logit: the casts, the softmax and their gradients.

    These are estimates from each kernel's passes over the logits, and were not timed on a GPU.
    """

    def __init__(self, layouts: "Layouts") -> None:
        self._layouts = layouts

    @cached_property
    def token_share(self) -> Column:
        """The share of a micro-batch's tokens that get logits."""
        return self._layouts.problem.workload.head_share

    @property
    def bytes_per_logit(self) -> Column:
        """The most that the loss holds at once."""
        raise NotImplementedError

    @property
    def gradient_bytes_per_logit(self) -> Column:
        """What the head's backward holds beside the gradient of its matrix."""
        return self._layouts.compute_bytes

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        """Return the seconds and operators of one micro-batch, beside the head's own matmuls."""
        traffic_s = self._logits * self.traffic_bytes / memory_bytes_per_s
        return Tally(memory_bound=traffic_s, operators=OPERATORS)

    @cached_property
    def _tokens(self) -> Column:
        return self._layouts.tokens * self.token_share

    @cached_property
    def _logits(self) -> Column:
        return self._tokens * self._layouts.vocab

    @property
    def _hidden(self) -> int:
        return self._layouts.problem.workload.stack.hidden

    def _input_gradient(self, element_bytes: Column) -> Column:
        """Return the size of the gradient of the head's input, for each logit."""
        return element_bytes * self._hidden / self._layouts.vocab

    def _matrix_gradient(self, element_bytes: Column) -> Column:
        """Return the size of the gradient of the head's matrix, for each logit."""
        return 0.0 if self._layouts.frozen else element_bytes * self._hidden / self._tokens

    def _chunking_cost(self, chunks: Column, memory_bytes_per_s: float) -> Tally:
        """Return what it costs that each chunk reads the matrix, and adds to its gradient."""
        matrix_bytes = self._layouts.vocab * self._hidden * self._layouts.compute_bytes
        return Tally(
            memory_bound=2 * chunks * matrix_bytes / memory_bytes_per_s,
            operators=OPERATORS_PER_CHUNK * chunks,
        )


class Fp32Loss(LossKernel):
    """Torch's cross-entropy, on logits that were cast to fp32."""

    traffic_bytes = 44

    @property
    def bytes_per_logit(self) -> Column:
        layouts = self._layouts
        framework = layouts.problem.framework
        measured = layouts.problem.workload.stack.head.measured_bytes_per_logit
        if measured and layouts.shard.transformers_code:
            return measured.of(layouts.shard)
        # The loss over a vocabulary that DTensor has split holds a fourth tensor.
        is_parallel = (layouts.tp > 1) & layouts.sharding.casts & framework.shards_logits
        return FP32_BYTES * (TORCH_COPIES + is_parallel)


class Bf16Loss(LossKernel):
    """Torch's cross-entropy, on the logits as the head makes them."""

    traffic_bytes = 16

    @property
    def bytes_per_logit(self) -> Column:
        return TORCH_COPIES * self._layouts.compute_bytes


class InPlaceLoss(LossKernel):
    """Megatron's loss turns an fp32 copy of the logits into their softmax, then the gradient."""

    traffic_bytes = 32

    @property
    def bytes_per_logit(self) -> Column:
        if self._layouts.shard.transformers_code:
            # Such kernels patch the loss of Transformers 4, which gets a shifted second copy.
            return 2 * FP32_BYTES
        return _with_fp32_copy(self._layouts.compute_bytes)


class FusedInPlaceLoss(InPlaceLoss):
    """Megatron's own fused loss holds the same, and makes fewer passes over it."""

    traffic_bytes = 24


class OverwritingLoss(LossKernel):
    """One kernel writes the logits' gradient over the logits, as Transformer Engine's does."""

    traffic_bytes = 12

    @property
    def bytes_per_logit(self) -> Column:
        return self._layouts.compute_bytes


class ChunkedBackwardLoss(Fp32Loss):
    """Torchtitan's `ChunkedLossWrapper` runs torch's loss and its backward on each chunk."""

    @property
    def bytes_per_logit(self) -> Column:
        # A chunk's logits stay until its backward is over.
        whole_bytes = super().bytes_per_logit + self._layouts.compute_bytes
        return whole_bytes / CHUNKS_OF_A_CHUNKED_BACKWARD + self._of_earlier_chunks

    @property
    def gradient_bytes_per_logit(self) -> Column:
        logits_and_gradient = 2 * self._layouts.compute_bytes / CHUNKS_OF_A_CHUNKED_BACKWARD
        return logits_and_gradient + self._of_earlier_chunks

    @property
    def _of_earlier_chunks(self) -> Column:
        # FSDP adds up the matrix's gradient in the format in which it reduces.
        return self._matrix_gradient(self._layouts.grad_bytes) + self._input_gradient(FP32_BYTES)

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        chunking = self._chunking_cost(CHUNKS_OF_A_CHUNKED_BACKWARD, memory_bytes_per_s)
        return super().cost(memory_bytes_per_s, head_forward_s) + chunking


class RecomputedChunksLoss(LossKernel):
    """The built-in trainer makes the logits in chunks of tokens, and again in backward."""

    traffic_bytes = Fp32Loss.traffic_bytes

    @cached_property
    def _chunks(self) -> Column:
        needed = np.ceil(self._layouts.tokens / MOST_TOKENS_OF_A_LOSS_CHUNK)
        return np.maximum(FEWEST_LOSS_CHUNKS, needed)

    @property
    def bytes_per_logit(self) -> Column:
        return _with_fp32_copy(self._layouts.compute_bytes) / self._chunks

    @property
    def gradient_bytes_per_logit(self) -> Column:
        return self.bytes_per_logit + self._input_gradient(self._layouts.compute_bytes)

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        chunking = self._chunking_cost(self._chunks, memory_bytes_per_s)
        softmax = super().cost(memory_bytes_per_s, head_forward_s)
        return softmax + chunking + {"recompute": head_forward_s}


class LigerLoss(LossKernel):
    """Liger's fused linear cross-entropy takes both gradients in forward, one chunk at a time.

    A chunk's logits take about as much as the head's input. This follows liger-kernel 0.8.
    """

    traffic_bytes = 6

    @cached_property
    def _chunk_tokens(self) -> Column:
        wanted = np.ceil(self._tokens / np.ceil(self._layouts.vocab / self._hidden))
        return np.minimum(self._tokens, np.exp2(np.ceil(np.log2(wanted))))

    @property
    def bytes_per_logit(self) -> Column:
        layouts = self._layouts
        chunk_bytes = layouts.compute_bytes * self._chunk_tokens / self._tokens
        # The matrix's gradient is there from the first chunk on, in the weights' own format.
        weight_bytes = np.where(layouts.shard.autocast, FP32_BYTES, layouts.compute_bytes)
        return chunk_bytes + self._matrix_gradient(weight_bytes) + self.gradient_bytes_per_logit

    @property
    def gradient_bytes_per_logit(self) -> Column:
        return self._input_gradient(self._layouts.compute_bytes)

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        chunks = np.ceil(self._tokens / self._chunk_tokens)
        softmax = super().cost(memory_bytes_per_s, head_forward_s)
        return softmax + self._chunking_cost(chunks, memory_bytes_per_s)


class TiledLoss(LossKernel):
    """TRL's fused head makes each tile of logits in forward, and again in backward."""

    traffic_bytes = 12

    @cached_property
    def token_share(self) -> Column:
        # Only its Triton path leaves the prompts out.
        return 1.0 if self._layouts.on_cpu else self._layouts.problem.workload.head_share

    @property
    def bytes_per_logit(self) -> Column:
        layouts = self._layouts
        if not layouts.on_cpu:
            return self._tile_buffer
        temporaries_bytes = np.minimum(layouts.vocab, TILE_VOCAB) * EAGER_TILE_BYTES
        return self._tile_buffer + self._for_each_logit(temporaries_bytes)

    @property
    def gradient_bytes_per_logit(self) -> Column:
        layouts = self._layouts
        # Both gradients are added up in fp32. The matrix's is then cast, unless the weights are
        # fp32, and only from then on is there the 16-bit gradient that any head has.
        sums = self._input_gradient(FP32_BYTES) + self._matrix_gradient(FP32_BYTES)
        in_tile = self.bytes_per_logit + sums - self._matrix_gradient(layouts.compute_bytes)
        is_cast = (layouts.loaded_bytes < FP32_BYTES) | layouts.sharding.stores_shards
        return np.maximum(in_tile, when(is_cast, self._tile_buffer + sums))

    @property
    def _tile_buffer(self) -> Column:
        return self._for_each_logit(TILE_VOCAB * self._layouts.compute_bytes)

    def _for_each_logit(self, row_bytes: Column) -> Column:
        """Return the size of a tile that has such a row for each of its tokens."""
        return np.minimum(self._tokens, TILE_TOKENS) * row_bytes / self._logits

    def cost(self, memory_bytes_per_s: float, head_forward_s: Column) -> Tally:
        tiles = np.ceil(self._tokens / TILE_TOKENS) * np.ceil(self._layouts.vocab / TILE_VOCAB)
        tiling = Tally(recompute=head_forward_s, operators=OPERATORS_PER_TILE * tiles)
        return super().cost(memory_bytes_per_s, head_forward_s) + tiling


class DirectLoss(LossKernel):
    """A loss on a few scores, or a mean squared error. It has no softmax to fuse."""

    traffic_bytes = 20

    @property
    def bytes_per_logit(self) -> Column:
        # The outputs lie beside their targets and their gradient in fp32.
        return self._layouts.compute_bytes + 2 * FP32_BYTES


def _with_fp32_copy(element_bytes: Column) -> Column:
    """Return the size of an element with its fp32 copy. One that is fp32 already needs none."""
    return FP32_BYTES + when(element_bytes < FP32_BYTES, element_bytes)
