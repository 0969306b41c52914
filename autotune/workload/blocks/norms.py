"""A layer's norms and residual sums."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from autotune.workload.blocks.block import Block, Saved, saved_by_norm
from autotune.workload.kernels import Elementwise, Kernel
from autotune.workload.matrices import Matrix
from autotune.workload.shard import FP32_BYTES, MASK_BYTES, Figure, Shard, where

Norm = Literal["rmsnorm", "layernorm"]


def norm_parameters(norm: Norm, width: int) -> int:
    """Return the parameters of a norm over so many elements. LayerNorm also has a bias."""
    return 2 * width if norm == "layernorm" else width


def norm_traffic_bytes(shard: Shard) -> Figure:
    """Return what a norm reads and writes for one element.

    An unfused RMSNorm casts to fp32 and makes four passes.
    """
    return where(shard.fused_norm, 2 * shard.compute_bytes, 44 - 4 * shard.compute_bytes)


def residual_norm(shard: Shard, hidden: int) -> Elementwise:
    """Return the work of one norm of the residual stream."""
    elements = shard.tokens * shard.residual_width(hidden)
    return Elementwise(elements * norm_traffic_bytes(shard), operators=2)


def gated_norm(shard: Shard, width: Figure) -> Elementwise:
    """Return the work of the norm after a scan, which also multiplies by a gate."""
    if shard.torch_fallback:
        # It makes eight passes in fp32, each of which reads and writes.
        return Elementwise(shard.tokens * width * 16 * FP32_BYTES, operators=12)
    return Elementwise(shard.tokens * width * 3 * shard.compute_bytes, operators=4)


@dataclass(frozen=True, kw_only=True)
class Norms(Block):
    """All the norms of a layer's residual stream, with its residual sums."""

    sums_over_tp: ClassVar[bool] = False

    hidden: int
    count: int
    norm: Norm
    sums: int = 2
    dropout: bool = False
    """A block's result goes through dropout before it is added."""

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        return {}

    @property
    def other_parameters(self) -> int:
        return norm_parameters(self.norm, self.count * self.hidden)

    @property
    def tensors(self) -> int:
        return self.count

    def saved(self, shard: Shard) -> list[Saved]:
        width = shard.residual_width(self.hidden)
        saved = [saved_by_norm("norms", self.count * width, shard)]
        if self.dropout:
            saved.append(Saved("dropout masks", self.sums * width, MASK_BYTES))
        return saved

    def kernels(self, shard: Shard) -> list[Kernel]:
        # Each sum reads two tensors and writes one.
        element_bytes = self.count * norm_traffic_bytes(shard) + 3 * self.sums * shard.compute_bytes
        moved_bytes = shard.tokens * shard.residual_width(self.hidden) * element_bytes
        # The counts are for two blocks, with the operators that split and join attention's heads.
        operators = where(shard.compiled, 8, where(shard.fused_norm, 14, 26))
        kernels: list[Kernel] = [Elementwise(moved_bytes, operators * self.sums / 2)]
        if self.dropout:
            kernels.append(self._dropout(shard))
        return kernels

    def _dropout(self, shard: Shard) -> Elementwise:
        """Return the work of dropout before each sum. Fused with it, it only writes its mask."""
        element_bytes = MASK_BYTES + where(shard.fused_elementwise, 0, 2 * shard.compute_bytes)
        elements = self.sums * shard.tokens * shard.residual_width(self.hidden)
        return Elementwise(elements * element_bytes, operators=self.sums)
