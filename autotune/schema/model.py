"""The architecture, and the counts that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from autotune.schema.errors import BadInput, require_at_most, require_positive

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "clamped_swiglu"]

SINK_CHANNELS = (
    8  # that the trainer adds to a head to carry its sink; fused kernels take multiples of 8
)


class Linear(NamedTuple):
    inputs: int
    outputs: int
    split: Literal["inputs", "outputs", "none"]  # by tensor parallelism


def weights_of(linears: Iterable[Linear]) -> int:
    return sum(linear.inputs * linear.outputs for linear in linears)


def window_block(window: int, seq_len: int) -> int:
    """The queries that the built-in trainer masks a window for at a time: the window or more, in equal blocks."""
    return -(-seq_len // max(1, seq_len // window))


def evenly_spread(count: int, layers: int) -> range:
    """So many of the layers, at even intervals, each after a run of the others."""
    interval = layers // max(1, min(count, layers))
    return range(interval - 1, layers, interval)[:count]


@dataclass(frozen=True, kw_only=True)
class Model:
    """A decoder-only transformer. The defaults are Llama's."""

    name: str = "model"  # a label: it never changes a prediction or a trial
    approximate: str | None = None  # how the real architecture differs from these fields
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_hidden: int  # of a dense layer; 0 if there is none
    vocab: int
    gated_mlp: bool = True
    activation: Activation = "silu"
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    norm_eps: float = 1e-5
    pre_norms: bool = True  # a norm before attention and before the MLP
    post_norms: bool = False  # and one after each
    qk_norm: Literal["none", "per_head", "full_width"] = "none"
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False  # in the router and the experts too
    tied_embeddings: bool = False
    learned_positions: int | None = None  # rows of the position table; None means RoPE
    rope_theta: float = 10_000.0
    attention_sinks: bool = False
    sliding_window: int | None = None
    full_attention_layers: int = 0  # those that ignore the window

    experts: int = 0
    experts_per_token: int = 0
    expert_ffn_hidden: int = 0
    shared_expert_ffn_hidden: int = 0
    dense_layers: int = 0  # that lead a model with experts
    router: Literal["softmax", "sigmoid"] = "softmax"
    normalized_routing: bool = (
        True  # the weights of a token's experts add up to 1, before the scale
    )
    routing_scale: float = 1.0
    expert_groups: int = 1
    expert_groups_per_token: int = 1  # a token's experts all come from its best groups

    kv_lora_rank: int | None = None  # set for multi-head latent attention
    q_lora_rank: int | None = None
    rope_head_dim: int = 0  # what latent attention adds to the head_dim of queries and keys

    def __post_init__(self) -> None:
        sizes = [
            "layers",
            "hidden",
            "heads",
            "kv_heads",
            "head_dim",
            "vocab",
            "norm_eps",
            "learned_positions",
        ]
        sizes += ["rope_theta", "sliding_window", "kv_lora_rank", "q_lora_rank"]
        sizes += ["routing_scale", "expert_groups", "expert_groups_per_token"]
        sizes += ["experts", "experts_per_token", "expert_ffn_hidden"] if self.experts else []
        sizes += ["ffn_hidden"] if self.dense_layers or not self.experts else []
        require_positive("model", **{name: getattr(self, name) for name in sizes})
        for name in (
            "ffn_hidden",
            "shared_expert_ffn_hidden",
            "dense_layers",
            "full_attention_layers",
            "rope_head_dim",
        ):
            if getattr(self, name) < 0:
                raise BadInput(f"model.{name}={getattr(self, name)} must not be negative.")
        require_at_most(
            "model", 2**14, layers=self.layers, heads=self.heads, head_dim=self.head_dim
        )
        require_at_most(
            "model", 2**24, hidden=self.hidden, ffn_hidden=self.ffn_hidden, vocab=self.vocab
        )
        require_at_most(
            "model", 2**24, experts=self.experts, expert_ffn_hidden=self.expert_ffn_hidden
        )
        if self.heads % self.kv_heads:
            raise BadInput(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")
        if self.learned_positions is None and self.head_dim % 2:
            raise BadInput(
                f"model.head_dim={self.head_dim} must be even, because RoPE rotates pairs."
            )
        if self.experts_per_token > self.experts:
            raise BadInput(
                f"model.experts_per_token={self.experts_per_token} is above model.experts={self.experts}."
            )
        if self.experts and self.dense_layers >= self.layers:
            raise BadInput(
                f"model.dense_layers={self.dense_layers} leaves none of {self.layers} layers for experts."
            )
        if (self.q_lora_rank or self.rope_head_dim) and not self.kv_lora_rank:
            raise BadInput(
                "model.q_lora_rank and model.rope_head_dim need model.kv_lora_rank, for latent attention."
            )
        if self.expert_groups_per_token > self.expert_groups:
            raise BadInput(
                f"model.expert_groups_per_token={self.expert_groups_per_token} is above "
                f"model.expert_groups={self.expert_groups}."
            )
        if self.activation == "clamped_swiglu" and not self.gated_mlp:
            raise BadInput("model.activation=clamped_swiglu needs model.gated_mlp=true.")
        if not self.layer_norms:
            raise BadInput(
                "model.pre_norms=false needs model.post_norms=true, or the layers would have no norm."
            )

    @property
    def qk_head_dim(self) -> int:
        return self.head_dim + self.rope_head_dim

    @property
    def padded_head_dim(self) -> int:
        """Of queries, keys and values alike, in the built-in trainer's attention kernel."""
        return self.qk_head_dim + SINK_CHANNELS * self.attention_sinks

    @property
    def suits_flash_window(self) -> bool:
        """FlashAttention's own sliding window has no place for a sink, and takes only these heads."""
        return not self.attention_sinks and self.qk_head_dim % 8 == 0 and self.qk_head_dim <= 256

    @property
    def query_width(self) -> int:
        return self.heads * self.qk_head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def mlp_inputs(self) -> int:
        """How many projections widen the input: gate and up, or up alone."""
        return 2 if self.gated_mlp else 1

    @property
    def expert_layers(self) -> int:
        return self.layers - self.dense_layers if self.experts else 0

    @property
    def routes_by_group(self) -> bool:
        """Groups are scored by their best two experts, and a model that was made smaller may have too few for that."""
        size, spare = divmod(self.experts, self.expert_groups)
        allowed = size * self.expert_groups_per_token
        return not spare and size > 1 and self.experts_per_token <= allowed < self.experts

    @property
    def attention_linears(self) -> list[Linear]:
        out = Linear(self.heads * self.head_dim, self.hidden, "inputs")
        if not self.kv_lora_rank:
            return [Linear(self.hidden, self.query_width + 2 * self.kv_width, "outputs"), out]
        latents = Linear(
            self.hidden, (self.q_lora_rank or 0) + self.kv_lora_rank + self.rope_head_dim, "none"
        )
        queries = Linear(self.q_lora_rank or self.hidden, self.query_width, "outputs")
        return [
            latents,
            queries,
            Linear(self.kv_lora_rank, 2 * self.heads * self.head_dim, "outputs"),
            out,
        ]

    def mlp_linears(self, width: int) -> list[Linear]:
        up, down = (
            Linear(self.hidden, self.mlp_inputs * width, "outputs"),
            Linear(width, self.hidden, "inputs"),
        )
        return [up, down] if width else []

    def mlp_parameters(self, width: int) -> int:
        linears = self.mlp_linears(width)
        return weights_of(linears) + self.mlp_bias * sum(linear.outputs for linear in linears)

    @property
    def attention_parameters(self) -> int:
        """With the layer's norms."""
        biases = (
            self.qkv_bias * (self.query_width + 2 * self.kv_width) + self.out_bias * self.hidden
        )
        qk_norms = {
            "none": 0,
            "per_head": 2 * self.head_dim,
            "full_width": self.query_width + self.kv_width,
        }
        latent_norms = (self.q_lora_rank or 0) + (self.kv_lora_rank or 0)
        norms = self._norm_parameters(
            self.layer_norms * self.hidden + qk_norms[self.qk_norm] + latent_norms
        )
        return (
            weights_of(self.attention_linears) + biases + norms + self.attention_sinks * self.heads
        )

    @property
    def layer_norms(self) -> int:
        return 2 * (self.pre_norms + self.post_norms)

    @property
    def dense_layer_parameters(self) -> int:
        return self.attention_parameters + self.mlp_parameters(self.ffn_hidden)

    @property
    def expert_layer_parameters(self) -> int:
        """Of a layer with experts, all but the routed experts themselves."""
        router = self.experts * (self.hidden + self.mlp_bias)
        return (
            self.attention_parameters + router + self.mlp_parameters(self.shared_expert_ffn_hidden)
        )

    @property
    def routed_parameters(self) -> int:
        """Of one layer's experts."""
        return self.experts * self.mlp_parameters(self.expert_ffn_hidden)

    @property
    def embedding_parameters(self) -> int:
        return self.vocab * self.hidden

    @property
    def parameters(self) -> int:
        dense = (self.layers - self.expert_layers) * self.dense_layer_parameters
        sparse = self.expert_layers * (self.expert_layer_parameters + self.routed_parameters)
        tables = self.embedding_parameters * (1 if self.tied_embeddings else 2)
        positions = (self.learned_positions or 0) * self.hidden
        return dense + sparse + tables + positions + self._norm_parameters(self.hidden)

    @property
    def active_weights(self) -> int:
        """Those that a token is multiplied by."""
        sparse_width = (
            self.experts_per_token * self.expert_ffn_hidden + self.shared_expert_ffn_hidden
        )
        sparse = weights_of(self.mlp_linears(sparse_width)) + self.experts * self.hidden
        dense = weights_of(self.mlp_linears(self.ffn_hidden))
        mlps = self.expert_layers * sparse + (self.layers - self.expert_layers) * dense
        return self.layers * weights_of(self.attention_linears) + mlps + self.embedding_parameters

    def window_of(self, layer: int) -> int | None:
        return (
            None
            if layer in evenly_spread(self.full_attention_layers, self.layers)
            else self.sliding_window
        )

    def attention_spans(self, seq_len: int) -> dict[int, int]:
        """How many layers look how many tokens back."""
        if not self.sliding_window or self.sliding_window >= seq_len:
            return {seq_len: self.layers}
        full = min(self.full_attention_layers, self.layers)
        return {seq_len: full, self.sliding_window: self.layers - full}

    def flops_per_token(self, seq_len: int, *, frozen: bool = False) -> int:
        """Model FLOPs of forward and backward, as in the PaLM paper's MFU: no recompute, no discount for the mask."""
        keys = sum(span * layers for span, layers in self.attention_spans(seq_len).items())
        return (4 if frozen else 6) * self.active_weights + 6 * keys * self.heads * (
            self.qk_head_dim + self.head_dim
        )

    def _norm_parameters(self, width: int) -> int:
        return 2 * width if self.norm == "layernorm" else width
