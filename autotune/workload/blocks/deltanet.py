"""Gated DeltaNet (Yang et al., arXiv 2412.06464), as in Qwen3-Next and Qwen3.5."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from autotune.workload.blocks.block import Block, Saved
from autotune.workload.blocks.norms import gated_norm
from autotune.workload.kernels import Convolution, Elementwise, Kernel, Matmuls, Scan
from autotune.workload.matrices import Matrix
from autotune.workload.shard import FP32_BYTES, Figure, Shard

# The tokens that the scan takes at a time, in fla and in transformers' fallback.
CHUNK = 64
FALLBACK_OPERATORS_PER_CHUNK = 9


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(Block):
    """Linear attention by the delta rule, after a short convolution and before a gated norm."""

    kernel_package: ClassVar[str | None] = "fla"

    hidden: int
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int

    @property
    def width(self) -> int:
        """The elements of a token's values."""
        return self.value_heads * self.value_dim

    @property
    def conv_width(self) -> int:
        """The channels of the convolution: the queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.width

    @property
    def projected_width(self) -> int:
        """The outputs of the first projections: those channels, the gate and two rates a head."""
        return self.conv_width + self.width + 2 * self.value_heads

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        widths = {"qkvz": self.conv_width + self.width, "ba": 2 * self.value_heads}
        widening = {
            f"deltanet.in_proj_{name}": Matrix(self.hidden, width, "outputs", fused_as="in")
            for name, width in widths.items()
        }
        return widening | {"deltanet.out_proj": Matrix(self.width, self.hidden, "inputs")}

    @property
    def other_parameters(self) -> int:
        # Each head has a decay and a time step's bias. All heads share the norm's weight.
        return self.conv_width * self.conv_kernel + 2 * self.value_heads + self.value_dim

    def mixing_flops(self, seq_len: int) -> int:
        # A key reads the state and writes to it, and a query reads it.
        return 6 * self.width * self.key_dim

    def cached_elements(self, shard: Shard, tokens: int) -> Figure:
        return (self.width * self.key_dim + self.conv_width * self.conv_kernel) / shard.tp

    def saved(self, shard: Shard) -> list[Saved]:
        if shard.torch_fallback:
            return self._saved_by_fallback(shard)
        heads, width = self.value_heads / shard.tp, self.width / shard.tp
        # Megatron repeats the queries and keys for each value head.
        key_heads = self.key_heads / shard.tp if shard.transformers_code else heads
        return [
            Saved("input", shard.input_width(self.hidden), role="matmul_input"),
            Saved("the projections' results", self.projected_width / shard.tp),
            Saved("queries, keys and values", 2 * key_heads * self.key_dim + width),
            Saved("each chunk's solved system", heads * CHUNK),
            *self._saved_by_norm(shard),
        ]

    def matmul_outputs(self, shard: Shard) -> list[Figure]:
        return [self.projected_width / shard.tp, shard.output_width(self.hidden)]

    def gradient_bytes(self, shard: Shard) -> Figure:
        if shard.torch_fallback:
            return 3 * FP32_BYTES * self.width / shard.tp
        # It rebuilds the states and the corrected keys and values. Each has a gradient.
        rebuilt = self._chunk_states + self._repeated_keys + 2 * self.width
        return shard.compute_bytes * (2 * rebuilt + self.conv_width) / shard.tp

    def kernels(self, shard: Shard) -> list[Kernel]:
        normed_bytes = 2 * self._repeated_keys / shard.tp * shard.compute_bytes
        return [
            Matmuls(matrices=self.matrices, tokens=shard.tokens, tp=shard.tp),
            Convolution(
                elements=shard.tokens * self.conv_width / shard.tp, fused=not shard.torch_fallback
            ),
            # Queries and keys are normalised, and the two rates are activated.
            Elementwise(2 * shard.tokens * normed_bytes, operators=12),
            self.scan(shard),
            gated_norm(shard, self.width / shard.tp),
        ]

    def scan(self, shard: Shard) -> Scan:
        """Return the scan's work: a triangular system in each chunk, and a state between chunks."""
        keys, values, scores = self._repeated_keys, self.width, self.value_heads * CHUNK
        flops = 6 * values * self.key_dim + CHUNK * (6 * keys + 4 * values)
        operators, looped_bytes = 15.0, 0.0
        if shard.torch_fallback:
            tensors = 36 * keys + 26 * values + 22 * scores + 9 * self._chunk_states
            moved_bytes = FP32_BYTES * tensors
            chunks = shard.seq_len / CHUNK
            operators = 70 + FALLBACK_OPERATORS_PER_CHUNK * chunks
            # The gradient of each chunk's slice is as large as the whole tensor, and is made and
            # added in four passes. So backward takes quadratic time.
            looped_bytes = chunks * 4 * FP32_BYTES * (3 * keys + 2 * values + scores)
        else:
            # Five kernels pass on the system, the corrected keys and values, and the states.
            tensors = 7 * keys + 6 * values + 2 * scores + 2 * self._chunk_states
            moved_bytes = shard.compute_bytes * tensors + 2 * FP32_BYTES * scores
        tokens = shard.tokens / shard.tp
        return Scan(
            flops=tokens * flops,
            moved_bytes=tokens * moved_bytes,
            operators=operators,
            exchanged_bytes=tokens * (self.projected_width + self.width) * shard.compute_bytes,
            fused=not shard.torch_fallback,
            looped_bytes=tokens * looped_bytes,
        )

    @property
    def _repeated_keys(self) -> int:
        """The elements of a token's keys, once each value head has its own."""
        return self.value_heads * self.key_dim

    @property
    def _chunk_states(self) -> float:
        """A token's share of the elements of its chunk's state."""
        return self.width * self.key_dim / CHUNK

    def _saved_by_norm(self, shard: Shard) -> list[Saved]:
        """Return what the gated norm and the last projection save."""
        width = self.width / shard.tp
        if not shard.transformers_code:
            return [Saved("the norm's input and result", 2 * width)]
        # Transformers leaves this norm unfused even when it has fla.
        return [
            Saved("the norm's input, and the gate before and after", 3 * width, FP32_BYTES),
            Saved("the norm's results", 3 * width),
        ]

    def _saved_by_fallback(self, shard: Shard) -> list[Saved]:
        """Return what transformers' torch code saves. It works in fp32, on a copy for each head."""
        keys, values = self._repeated_keys / shard.tp, self.width / shard.tp
        # In fp32 no cast makes the heads contiguous, so the matmuls save copies of their own.
        is_fp32 = shard.compute_bytes == FP32_BYTES
        return [
            Saved("input", shard.input_width(self.hidden)),
            Saved("contiguous queries and keys", 4 * keys, when=is_fp32),
            Saved("the convolution's input and result", 2 * self.conv_width / shard.tp),
            Saved("queries and keys, scaled and decayed", 8 * keys, FP32_BYTES),
            Saved("values, and their corrections", 3 * values, FP32_BYTES),
            Saved("decays and scores", 5 * self.value_heads * CHUNK / shard.tp, FP32_BYTES),
            Saved("states", self._chunk_states / shard.tp, FP32_BYTES),
            *self._saved_by_norm(shard),
        ]
