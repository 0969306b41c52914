"""The Mamba-2 mixer (Dao and Gu, arXiv 2405.21060), as in Nemotron-H."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from autotune.workload.blocks.block import Block, Saved
from autotune.workload.blocks.norms import gated_norm
from autotune.workload.kernels import Convolution, Elementwise, Kernel, Matmuls, Scan
from autotune.workload.matrices import Matrix
from autotune.workload.shard import FP32_BYTES, Figure, Shard, where

# The tokens that the scan takes at a time, in Megatron and in Nemotron's configs.
CHUNK = 128


@dataclass(frozen=True, kw_only=True)
class Mamba(Block):
    """A projection, a short convolution, a selective scan, a gated norm and a projection."""

    kernel_package: ClassVar[str | None] = "mamba_ssm"

    hidden: int
    heads: int
    head_dim: int
    state: int
    groups: int
    conv_kernel: int

    @property
    def width(self) -> int:
        """The elements of a token that the scan mixes."""
        return self.heads * self.head_dim

    @property
    def conv_width(self) -> int:
        """The channels of the convolution: the scan's input, and each group's B and C."""
        return self.width + 2 * self.groups * self.state

    @property
    def projected_width(self) -> int:
        """The outputs of the first projection: those channels, the gate and the time steps."""
        return self.conv_width + self.width + self.heads

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        return {
            "mamba.in_proj": Matrix(self.hidden, self.projected_width, "outputs"),
            "mamba.out_proj": Matrix(self.width, self.hidden, "inputs"),
        }

    @property
    def other_parameters(self) -> int:
        convolution = self.conv_width * (self.conv_kernel + 1)
        # Each head has a decay, a skip weight and a time step's bias. The norm has a weight.
        return convolution + 3 * self.heads + self.width

    def mixing_flops(self, seq_len: int) -> int:
        # A token writes to the state and reads from it. This counts no chunk's inner products.
        return 4 * self.width * self.state

    def cached_elements(self, shard: Shard, tokens: int) -> Figure:
        return (self.width * self.state + self.conv_width * self.conv_kernel) / shard.tp

    def saved(self, shard: Shard) -> list[Saved]:
        saved = [
            Saved("input", shard.input_width(self.hidden), role="matmul_input"),
            Saved("the projection's result", self.projected_width / shard.tp),
        ]
        if shard.torch_fallback:
            return saved + self._saved_by_fallback(shard)
        width = self.width / shard.tp
        # Backward repeats the convolution. In transformers it repeats the norm too.
        return [
            *saved,
            Saved("the scan's result", width),
            Saved("the norm's gate and result", 2 * width, when=not shard.transformers_code),
        ]

    def matmul_outputs(self, shard: Shard) -> list[Figure]:
        return [self.projected_width / shard.tp, shard.output_width(self.hidden)]

    def gradient_bytes(self, shard: Shard) -> Figure:
        if shard.torch_fallback:
            return FP32_BYTES * self.heads * CHUNK / shard.tp
        # It rebuilds the convolution's result, the states and the scores. Each has a gradient.
        in_fp32 = 2 * (self._chunk_states + self.groups * CHUNK)
        elements = self.projected_width + 2 * self.conv_width
        return (FP32_BYTES * in_fp32 + shard.compute_bytes * elements) / shard.tp

    def kernels(self, shard: Shard) -> list[Kernel]:
        tokens, fused = shard.tokens / shard.tp, not shard.torch_fallback
        # Megatron's tensors have the sequence first and the scan's the batch, so it copies them.
        has_a_batch = shard.tokens * shard.cp > shard.seq_len
        transposes = has_a_batch & (not shard.transformers_code)
        transposed_bytes = tokens * (self.projected_width + self.width) * shard.compute_bytes
        return [
            Matmuls(matrices=self.matrices, tokens=shard.tokens, tp=shard.tp),
            Elementwise(where(transposes, 2 * transposed_bytes, 0), operators=4),
            Convolution(elements=tokens * self.conv_width, fused=fused, repeated=fused),
            self.scan(shard),
            gated_norm(shard, self.width / shard.tp),
        ]

    def scan(self, shard: Shard) -> Scan:
        """Return the scan's work: attention inside each chunk, and a state between chunks."""
        # The fallback repeats B and C for every head, and so scores each head apart.
        scored = self.heads if shard.torch_fallback else self.groups
        flops = 4 * self.width * self.state + 2 * CHUNK * (self.width + scored * self.state)
        if shard.torch_fallback:
            tensors = 16.0 * self.heads * (CHUNK + self.state) + 20 * self.width
            moved_bytes = FP32_BYTES * (tensors + 8 * self._chunk_states)
        else:
            # Two kernels read the input. States are written and read in fp32, and again in 16 bits.
            tensors = 2 * self.conv_width + self.width + 2 * self._chunk_states
            in_fp32 = 2 * (self._chunk_states + self.groups * CHUNK)
            moved_bytes = shard.compute_bytes * tensors + FP32_BYTES * in_fp32
        tokens = shard.tokens / shard.tp
        return Scan(
            flops=tokens * flops,
            moved_bytes=tokens * moved_bytes,
            operators=90 if shard.torch_fallback else 20,
            exchanged_bytes=tokens * (self.projected_width + self.width) * shard.compute_bytes,
            fused=not shard.torch_fallback,
        )

    @property
    def _chunk_states(self) -> float:
        """A token's share of the elements of its chunk's state."""
        return self.width * self.state / CHUNK

    def _saved_by_fallback(self, shard: Shard) -> list[Saved]:
        """Return what transformers' torch code saves. It works in fp32, on a copy for each head."""
        width, heads = self.width / shard.tp, self.heads / shard.tp
        conv_width = self.conv_width / shard.tp
        is_fp32 = shard.compute_bytes == FP32_BYTES
        # In fp32 a cast makes no copy, and so keeps all of the tensor that it was cut from.
        casts = where(is_fp32, conv_width, 2 * width)
        return [
            Saved("the convolution's result", conv_width),
            Saved("the scan's input and the gate", casts, FP32_BYTES),
            Saved("copies of the scan's input, and its states' output", 4 * width, FP32_BYTES),
            Saved("B and C for each head", 5 * heads * self.state, FP32_BYTES),
            Saved("decays, scores and their product", 3 * heads * CHUNK, FP32_BYTES),
            Saved("states", 2 * self._chunk_states / shard.tp, FP32_BYTES),
            Saved("the norm's inputs", 3 * width, FP32_BYTES),
            Saved("the norm's results", 2 * width),
        ]
