"""A layer that was read from transformers' own code."""

from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

from autotune.workload.blocks.block import Block, Saved
from autotune.workload.blocks.norms import Norms
from autotune.workload.measured import ByMode, Measured
from autotune.workload.shard import Figure, Shard, larger, where
from autotune.workload.stack import Layer


class Eager(NamedTuple):
    """How transformers runs a block that has a formula too."""

    measured: Measured
    has_gpu_kernel: bool
    """On a GPU, a fused kernel replaces the code that was measured."""


@dataclass(frozen=True, kw_only=True)
class ProfiledLayer(Layer):
    """Where transformers' eager code runs, its measured memory takes the formulas' place."""

    parameter_count: int
    eager: tuple[Eager | None, ...]
    """One for each block, or None where that block's own figures hold."""
    measured_input_bytes: ByMode | None
    measured_cast_parameters: int | None

    @cached_property
    def parameters(self) -> int:
        return self.parameter_count

    @property
    def cast_parameters(self) -> int:
        return self.measured_cast_parameters or super().cast_parameters

    def saved(self, shard: Shard) -> list[tuple[Block, Saved]]:
        saved = []
        for block, eager in zip(self.blocks, self.eager, strict=True):
            is_eager = _runs_eagerly(block, eager, shard)
            for tensor in block.saved(shard):
                saved.append((block, tensor._replace(when=where(is_eager, False, tensor.when))))
            for tensor in eager.measured.saved(shard) if eager else ():
                saved.append((block, tensor._replace(when=where(is_eager, tensor.when, False))))
        return saved

    def gradient_bytes(self, shard: Shard) -> Figure:
        sizes = []
        for block, eager in zip(self.blocks, self.eager, strict=True):
            measured = eager.measured.gradient_bytes(shard) if eager else 0
            is_eager = _runs_eagerly(block, eager, shard)
            sizes.append(where(is_eager, measured, block.gradient_bytes(shard)))
        return reduce(larger, sizes)

    def input_bytes(self, shard: Shard, hidden: int) -> Figure:
        if self.measured_input_bytes is None or not shard.transformers_code or shard.upcast:
            return super().input_bytes(shard, hidden)
        in_fp32 = super().input_bytes(shard, hidden)
        return where(shard.autocasts_frozen, in_fp32, self.measured_input_bytes.of(shard))


def _runs_eagerly(block: Block, eager: Eager | None, shard: Shard) -> Figure:
    """Return whether each recipe runs the very code that was measured."""
    if eager is None or not shard.transformers_code:
        return False
    if shard.upcast and block.is_mlp:  # No run of transformers shows what bitsandbytes returns.
        return False
    is_replaced = shard.compiled
    if isinstance(block, Norms) and block.norm == "rmsnorm":
        is_replaced = is_replaced | shard.fused_norm
    if eager.has_gpu_kernel and not shard.on_cpu:
        is_replaced = is_replaced | (block.kernel_package is not None) | (shard.math_attention == 0)
    return is_replaced == 0
