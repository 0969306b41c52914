"""DeepSeek's sparse attention (DSA), as in DeepSeek-V3.2 and GLM-5."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from autotune.workload.blocks.block import Saved
from autotune.workload.blocks.latent_attention import LatentAttention
from autotune.workload.blocks.norms import norm_parameters
from autotune.workload.kernels import DotProductAttention, IndexScores, Kernel
from autotune.workload.matrices import Matrix
from autotune.workload.shard import FP32_BYTES, Figure, Shard

INDEX_BYTES = 4


@dataclass(frozen=True, kw_only=True)
class SparseAttention(LatentAttention):
    """Latent attention over the `topk` keys that a small indexer picks for each query."""

    index_heads: int
    index_head_dim: int
    topk: int

    @property
    def matrices(self) -> Mapping[str, Matrix]:
        index_width = self.index_heads * self.index_head_dim
        return {
            **super().matrices,
            "attention.index_query": Matrix(self.query_rank or self.hidden, index_width, "none"),
            "attention.index_key": Matrix(self.hidden, self.index_head_dim, "none"),
            "attention.index_weights": Matrix(self.hidden, self.index_heads, "none"),
        }

    @property
    def other_parameters(self) -> int:
        return super().other_parameters + norm_parameters("layernorm", self.index_head_dim)

    def mixing_flops(self, seq_len: int) -> int:
        indexing = 2 * seq_len * self.index_heads * self.index_head_dim
        # A pass counts backward as twice forward, but the indexer's scores are made only once.
        return super().mixing_flops(min(seq_len, self.topk)) + indexing // 3

    def saved(self, shard: Shard) -> list[Saved]:
        saved = super().saved(shard)
        if shard.transformers_code:
            return [*saved, Saved("mask", shard.seq_len)]
        # The indexer learns from a loss of its own, which transformers does not have.
        return [
            *saved,
            Saved("the chosen keys", min(shard.seq_len, self.topk), INDEX_BYTES),
            Saved("the indexer's queries and keys", (self.index_heads + 1) * self.index_head_dim),
        ]

    def gradient_bytes(self, shard: Shard) -> Figure:
        # The indexer's scores are gone by then, but recomputing a layer makes them again.
        return super().gradient_bytes(shard) + self._index_score_bytes(shard)

    def cached_elements(self, shard: Shard, tokens: int) -> Figure:
        return super().cached_elements(shard, tokens) + tokens * self.index_head_dim

    def kernels(self, shard: Shard) -> list[Kernel]:
        # Transformers scores the masked half too.
        keys = shard.seq_len if shard.transformers_code else shard.seq_len / 2
        scores = IndexScores(
            flops=2 * shard.tokens * keys * self.index_heads * self.index_head_dim,
            moved_bytes=3 * shard.tokens * self._index_score_bytes(shard),
            fused=not shard.transformers_code,
        )
        return [*super().kernels(shard), scores]

    def dot_product(self, shard: Shard) -> DotProductAttention:
        """Return attention over the chosen keys, or under a mask if that is less work."""
        dense = super().dot_product(shard)
        if shard.transformers_code:
            return replace(dense, causal=False)  # a mask keeps the kernel from skipping any keys
        # A sparse kernel has all heads read the latent itself, which is wider than a head.
        key_dim, value_dim = self.kv_rank + self.rope_head_dim, self.kv_rank
        dense_work = shard.seq_len / 2 * (dense.qk_head_dim + dense.v_head_dim)
        if dense_work <= self.topk * (key_dim + value_dim):
            return dense
        return replace(
            dense,
            kv_heads=1,
            qk_head_dim=key_dim,
            v_head_dim=value_dim,
            padded_head_dim=None,
            window=self.topk,
            masks_window=False,
        )

    def _index_score_bytes(self, shard: Shard) -> int:
        """Return the size of one token's scores. Transformers holds each head's, twice over."""
        copies = 2 * self.index_heads if shard.transformers_code else 1
        return copies * shard.seq_len * FP32_BYTES
