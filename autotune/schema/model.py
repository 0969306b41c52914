"""The architecture, and the counts that follow from it."""

from dataclasses import dataclass
from typing import Literal

from autotune.schema.errors import BadInput, require_at_most, require_positive

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]


@dataclass(frozen=True, kw_only=True)
class Model:
    """A dense decoder-only transformer. The defaults are Llama's."""

    name: str = "model"  # a label: it never changes a prediction or a trial
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_hidden: int
    vocab: int
    gated_mlp: bool = True
    activation: Activation = "silu"
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    norm_eps: float = 1e-5
    qk_norm: Literal["none", "per_head"] = "none"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied_embeddings: bool = False
    learned_positions: int | None = None  # rows of the position table; None means RoPE
    rope_theta: float = 10_000.0
    sliding_window: int | None = None

    def __post_init__(self) -> None:
        require_positive(
            "model",
            layers=self.layers,
            hidden=self.hidden,
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            ffn_hidden=self.ffn_hidden,
            vocab=self.vocab,
            norm_eps=self.norm_eps,
            learned_positions=self.learned_positions,
            rope_theta=self.rope_theta,
            sliding_window=self.sliding_window,
        )
        require_at_most("model", 2**14, layers=self.layers, heads=self.heads, head_dim=self.head_dim)
        require_at_most("model", 2**24, hidden=self.hidden, ffn_hidden=self.ffn_hidden, vocab=self.vocab)
        if self.heads % self.kv_heads:
            raise BadInput(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")
        if self.learned_positions is None and self.head_dim % 2:
            raise BadInput(f"model.head_dim={self.head_dim} must be even, because RoPE rotates pairs.")

    @property
    def query_width(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def mlp_inputs(self) -> int:
        """How many projections widen the input: gate and up, or up alone."""
        return 2 if self.gated_mlp else 1

    @property
    def layer_matmul_parameters(self) -> int:
        return self.hidden * (2 * self.query_width + 2 * self.kv_width + (self.mlp_inputs + 1) * self.ffn_hidden)

    @property
    def layer_parameters(self) -> int:
        biases = (
            self.qkv_bias * (self.query_width + 2 * self.kv_width)
            + self.out_bias * self.hidden
            + self.mlp_bias * (self.mlp_inputs * self.ffn_hidden + self.hidden)
        )
        qk_norms = 2 * self._norm_parameters(self.head_dim) if self.qk_norm == "per_head" else 0
        return self.layer_matmul_parameters + biases + qk_norms + 2 * self._norm_parameters(self.hidden)

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        tables = self.embedding_parameters * (1 if self.tied_embeddings else 2)
        positions = (self.learned_positions or 0) * self.hidden
        return self.layers * self.layer_parameters + tables + positions + self._norm_parameters(self.hidden)

    def flops_per_token(self, seq_len: int) -> int:
        """Model FLOPs of forward and backward, as in the PaLM paper's MFU: no recompute, no discount for the mask."""
        matmul_parameters = self.layers * self.layer_matmul_parameters + self.embedding_parameters
        return 6 * matmul_parameters + 12 * self.layers * self.query_width * seq_len

    def _norm_parameters(self, width: int) -> int:
        return 2 * width if self.norm == "layernorm" else width
