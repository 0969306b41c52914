"""The block that begins each depth of multi-token prediction (MTP), as in DeepSeek-V3."""

from collections.abc import Mapping
from dataclasses import dataclass

from autotune.workload.blocks.block import Block, Saved
from autotune.workload.kernels import Elementwise, Kernel, Matmuls
from autotune.workload.matrices import Matrix
from autotune.workload.shard import Shard


@dataclass(frozen=True, kw_only=True)
class MtpProjection(Block):
    """It joins a token's state to the next token's embedding, and narrows the two to one."""

    hidden: int

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        return {"mtp.eh_proj": Matrix(2 * self.hidden, self.hidden, "outputs")}

    def saved(self, shard: Shard) -> list[Saved]:
        return [
            Saved("input", 2 * shard.input_width(self.hidden)),
            Saved("the head's input", shard.input_width(self.hidden)),
        ]

    def kernels(self, shard: Shard) -> list[Kernel]:
        # The embedding is looked up, and both halves are copied into one tensor.
        moved_bytes = 6 * shard.tokens * shard.residual_width(self.hidden) * shard.compute_bytes
        return [
            Matmuls(matrices=self.matrices, tokens=shard.tokens, tp=shard.tp),
            Elementwise(moved_bytes, operators=10),
        ]
