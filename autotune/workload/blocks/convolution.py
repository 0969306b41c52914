"""The gated short convolution, which takes attention's place in most of LFM2's layers."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from autotune.workload.blocks.block import Block, Saved
from autotune.workload.kernels import Convolution, Elementwise, Kernel, Matmuls
from autotune.workload.matrices import Matrix
from autotune.workload.shard import Figure, Shard, where


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(Block):
    """A depthwise convolution over the last few tokens, with a gate before it and one after."""

    kernel_package: ClassVar[str | None] = "causal_conv1d"

    hidden: int
    conv_kernel: int

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        return {
            "conv.in_proj": Matrix(self.hidden, 3 * self.hidden, "outputs"),
            "conv.out_proj": Matrix(self.hidden, self.hidden, "inputs"),
        }

    @property
    def other_parameters(self) -> int:
        return self.hidden * self.conv_kernel

    def cached_elements(self, shard: Shard, tokens: int) -> Figure:
        return self.hidden * self.conv_kernel / shard.tp

    def saved(self, shard: Shard) -> list[Saved]:
        channels = self.hidden / shard.tp
        return [
            Saved("input", shard.input_width(self.hidden)),
            Saved("the gates and the values", 3 * channels),
            Saved("the convolution's input and result", 2 * channels),
            Saved("output", channels),
        ]

    def matmul_outputs(self, shard: Shard) -> list[Figure]:
        return [3 * self.hidden / shard.tp, shard.output_width(self.hidden)]

    def gradient_bytes(self, shard: Shard) -> Figure:
        return 3 * self.hidden / shard.tp * shard.compute_bytes

    def kernels(self, shard: Shard) -> list[Kernel]:
        channels = self.hidden / shard.tp
        # Each gate reads two tensors and writes one. Eager code then transposes the result.
        tensors = where(shard.fused_elementwise, 6, 8)
        return [
            Matmuls(matrices=self.matrices, tokens=shard.tokens, tp=shard.tp),
            Convolution(elements=shard.tokens * channels, fused=not shard.torch_fallback),
            Elementwise(shard.tokens * channels * tensors * shard.compute_bytes, operators=7),
        ]
