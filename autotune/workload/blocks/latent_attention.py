"""Multi-head latent attention (MLA), as in DeepSeek-V2 and V3."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from autotune.workload.blocks.attention import Attention
from autotune.workload.blocks.block import RecomputeModule
from autotune.workload.kernels import Kernel, Matmuls
from autotune.workload.matrices import Matrix
from autotune.workload.shard import Figure, Shard


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """Attention whose keys and values, and perhaps queries, come from low-rank latents."""

    modules_that_drop_qkv: ClassVar[tuple[RecomputeModule, ...]] = ("mla_up_proj",)

    kv_rank: int
    query_rank: int | None = None
    rope_head_dim: int = 0
    """The rotated channels that are added to each head of the queries and keys."""

    @property
    def qk_head_dim(self) -> int:
        return self.head_dim + self.rope_head_dim

    @property
    def latent_width(self) -> int:
        return self.kv_rank + (self.query_rank or 0)

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        latent_widths = {
            "attention.query_latent": self.query_rank,
            "attention.key_value_latent": self.kv_rank,
            "attention.rope_key": self.rope_head_dim,
        }
        latents = {
            path: Matrix(self.hidden, width, "none", fused_as="latents")
            for path, width in latent_widths.items()
            if width
        }
        query_width, out_width = self.heads * self.qk_head_dim, self.heads * self.value_dim
        kv_width = self.heads * self.head_dim + out_width
        return {
            "attention.query": Matrix(self.query_rank or self.hidden, query_width, "outputs"),
            **latents,
            "attention.key_value": Matrix(self.kv_rank, kv_width, "outputs"),
            "attention.out": Matrix(out_width, self.hidden, "inputs"),
        }

    def repeated_kernels(self, shard: Shard) -> dict[RecomputeModule, list[Kernel]]:
        paths = ("attention.query", "attention.key_value")
        widening = {path: self.matrices[path] for path in paths}
        up_projections = Matmuls(matrices=widening, tokens=shard.tokens, tp=shard.tp)
        return {
            **super().repeated_kernels(shard),
            "mla_up_proj": [up_projections, self.rotation(shard)],
        }

    def local_kv_heads(self, shard: Shard) -> Figure:
        """Return all of a rank's heads, since keys and values are rebuilt for each."""
        return self.heads / shard.tp

    def cached_elements(self, shard: Shard, tokens: int) -> Figure:
        """Return the size of the latents, which every rank keeps whole."""
        return min(self.window or tokens, tokens) * (self.kv_rank + self.rope_head_dim)

    def matmul_outputs(self, shard: Shard) -> list[Figure]:
        if not shard.native_code:
            return super().matmul_outputs(shard)
        widths = self.widths(shard)
        outputs: list[Figure] = [self.query_rank] if self.query_rank else []
        unrotated_keys = self.heads / shard.tp * self.head_dim
        outputs += [widths.query, self.kv_rank, unrotated_keys + widths.value]
        if self.rope_head_dim:
            outputs.append(self.rope_head_dim)
        return [*outputs, self.hidden]
