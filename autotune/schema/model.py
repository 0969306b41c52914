"""The `model` section: flat settings that describe one stack of blocks."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from autotune.schema.errors import BadInput, require_at_most, require_positive
from autotune.schema.framework import ModelCode
from autotune.schema.layer_pattern import ATTENTION, EXPERTS, MLP, check_pattern, check_scans
from autotune.schema.model_blocks import block_of, flat_stack
from autotune.schema.profile import ModelKind, Profile, parse_profile
from autotune.schema.profile_blocks import stack_of
from autotune.workload.blocks.attention import Attention, QkNorm
from autotune.workload.blocks.mlp import ActivationName
from autotune.workload.blocks.norms import Norm
from autotune.workload.passes import ADAPTER_TRAINING, FULL_TRAINING
from autotune.workload.stack import Stack


def evenly_spread(count: int, layers: int) -> range:
    """Return the numbers of so many layers at even intervals, each after a run of the others."""
    interval = layers // max(1, min(count, layers))
    return range(interval - 1, layers, interval)[:count]


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model's architecture. The defaults are Llama's."""

    name: str = "model"
    """A label for folders and tables. It never changes a prediction or a trial."""
    approximate: str | None = None
    """How the real architecture differs from these settings. It is shown as a note."""
    architecture: str | None = None
    """The class in transformers or diffusers, for a model that is more than these settings
    describe. They are then only its main sizes. Reading a config.json sets it."""
    profile: str | None = field(default=None, compare=False, repr=False)
    """What transformers' own code showed of the model, as JSON. Reading a config.json sets it."""
    trust_remote_code: bool = field(default=False, compare=False)
    """Whether Python files that come with a config.json may run, if transformers lacks its model
    type. It counts only on the command line, and never in a file."""

    layers: int
    """The number of layers. With `layer_pattern`, it is the pattern's length unless stated."""
    hidden: int
    """The width of the residual stream."""
    heads: int
    """The number of query heads. It is not needed if no layer has attention."""
    kv_heads: int
    """The number of key and value heads: `heads` unless stated, and fewer with GQA."""
    head_dim: int
    """The size of a head: `hidden / heads` unless stated."""
    ffn_hidden: int
    """The width of a dense layer's MLP. It is not needed if every layer has experts."""
    vocab: int
    """The size of the vocabulary."""
    layer_pattern: str | None = None
    """A hybrid's blocks in order, one letter each: `M` Mamba-2, `D` gated DeltaNet, `C` short
    convolution, `*` attention, `-` MLP and `E` experts. It has one or two for each layer."""
    mtp_layers: int = 0
    """The depth of multi-token prediction (MTP). Each adds a layer, and its own logits and loss."""
    dropout: float = 0.0
    """The share of attention's scores, and of each block's output, that dropout zeroes."""

    gated_mlp: bool = True
    """The MLP has a gate, as in SwiGLU."""
    activation: ActivationName = "silu"
    """The MLP's activation function. `relu2` is ReLU squared; `clamped_swiglu` is gpt-oss's."""
    norm: Norm = "rmsnorm"
    """The kind of every norm."""
    norm_eps: float = 1e-5
    """The epsilon of every norm."""
    pre_norms: bool = True
    """There is a norm before attention and before the MLP."""
    post_norms: bool = False
    """There is a norm after each of them. Gemma has both kinds, and OLMo 2 only these."""
    qk_norm: QkNorm = "none"
    """A norm on queries and keys: `per_head` as in Qwen3, or `full_width` as in OLMo 2."""
    qkv_bias: bool = False
    """The query, key and value projections have biases."""
    out_bias: bool = False
    """Attention's output projection has a bias."""
    mlp_bias: bool = False
    """The MLPs have biases, and so do the router and the experts."""
    tied_embeddings: bool = False
    """The head uses the embedding's matrix."""
    learned_positions: int | None = None
    """The number of learned position embeddings. Null means RoPE."""
    rope_theta: float = 10_000.0
    """The base of RoPE's frequencies."""
    rope_share: float = 1.0
    """The share of each head that RoPE rotates. With 0, attention has no positions (NoPE)."""
    v_head_dim: int | None = None
    """The size of a value's head. Null means `head_dim`."""
    attention_gate: bool = False
    """A sigmoid gate scales attention's output. It doubles the queries' projection."""
    attention_sinks: bool = False
    """Each head has a learned sink, as in gpt-oss."""
    sliding_window: int | None = None
    """How many tokens attention looks back. Null means the whole sequence."""
    full_attention_layers: int = 0
    """How many layers ignore the window. They are spread evenly."""

    experts: int = 0
    """The routed experts of each MoE layer. 0 means a dense model."""
    experts_per_token: int = 0
    """The experts that the router picks for each token."""
    expert_ffn_hidden: int = 0
    """The width of one routed expert."""
    shared_expert_ffn_hidden: int = 0
    """The total width of the experts that every token meets."""
    shared_expert_gate: bool = False
    """A sigmoid gate scales their result, as in Qwen3-Next."""
    moe_latent: int | None = None
    """The width that tokens are projected to for the routed experts. Null means `hidden`."""
    dense_layers: int = 0
    """The layers without experts at the start of an MoE model."""
    router: Literal["softmax", "sigmoid"] = "softmax"
    """The function that turns the router's logits into scores."""
    normalized_routing: bool = True
    """The weights of a token's experts add up to 1, before the scale."""
    routing_scale: float = 1.0
    """A factor on those weights."""
    expert_groups: int = 1
    """The groups that the experts form for routing, as in DeepSeek-V3."""
    expert_groups_per_token: int = 1
    """A token's experts all come from so many of its best groups. If there are too few experts
    for that, a note says that any may be chosen."""

    kv_lora_rank: int | None = None
    """The width of the keys' and values' latent. Setting it turns latent attention (MLA) on."""
    q_lora_rank: int | None = None
    """The width of the queries' latent, if they have one."""
    rope_head_dim: int = 0
    """The rotated channels that latent attention adds to `head_dim` in queries and keys."""
    index_topk: int | None = None
    """The keys that an indexer picks for each query. Setting it turns sparse attention (DSA) on."""
    index_heads: int = 0
    """The number of the indexer's heads."""
    index_head_dim: int = 0
    """The size of each of them."""

    mamba_heads: int = 0
    """The heads of a Mamba-2 block: enough for twice `hidden` unless stated."""
    mamba_head_dim: int = 0
    """The size of each of them: 64 unless stated."""
    mamba_state: int = 0
    """The size of the state of each channel: 128 unless stated."""
    mamba_groups: int = 0
    """The groups of heads that share B and C: up to 8 unless stated."""
    delta_key_heads: int = 0
    """The query and key heads of a gated DeltaNet block."""
    delta_value_heads: int = 0
    """Its value heads."""
    delta_key_dim: int = 0
    """The size of its query and key heads."""
    delta_value_dim: int = 0
    """The size of its value heads."""
    conv_kernel: int = 4
    """The tokens that the convolution of an `M`, `D` or `C` block spans."""

    def __post_init__(self) -> None:
        check_pattern(self)
        self._check_sizes()
        check_scans(self)
        if self.has(ATTENTION):
            self._check_attention()
            self._check_indexer()
        self._check_experts()
        if not 0 <= self.dropout < 1:
            raise BadInput(f"model.dropout={self.dropout} must be at least 0 and below 1.")
        if self.activation == "clamped_swiglu" and not self.gated_mlp:
            raise BadInput("model.activation=clamped_swiglu needs model.gated_mlp=true.")
        if not (self.pre_norms or self.post_norms):
            raise BadInput(
                "model.pre_norms=false needs model.post_norms=true, "
                "or the layers would have no norm."
            )

    def _check_sizes(self) -> None:
        positive = ["layers", "hidden", "vocab", "norm_eps", "conv_kernel"]
        if self.has(ATTENTION):
            positive += ["heads", "kv_heads", "head_dim"]
        positive += ["learned_positions", "rope_theta", "sliding_window"]
        positive += ["kv_lora_rank", "q_lora_rank", "v_head_dim", "index_topk", "moe_latent"]
        positive += ["routing_scale", "expert_groups", "expert_groups_per_token"]
        if self.experts:
            positive += ["experts", "experts_per_token", "expert_ffn_hidden"]
        if self.has(MLP):
            positive.append("ffn_hidden")
        require_positive("model", **self._settings(*positive))

        counts = ["ffn_hidden", "shared_expert_ffn_hidden", "dense_layers"]
        counts += ["full_attention_layers", "rope_head_dim", "mtp_layers"]
        for name, count in self._settings(*counts).items():
            if count < 0:
                raise BadInput(f"model.{name}={count} must not be negative.")

        require_at_most("model", 2**14, **self._settings("layers", "heads", "head_dim"))
        require_at_most("model", 2**6, mtp_layers=self.mtp_layers)
        widths = self._settings("hidden", "ffn_hidden", "vocab", "experts", "expert_ffn_hidden")
        require_at_most("model", 2**24, **widths)

    def _check_attention(self) -> None:
        if self.heads % self.kv_heads:
            raise BadInput(f"model.kv_heads={self.kv_heads} must divide model.heads={self.heads}.")
        if self.learned_positions is None and self.head_dim % 2:
            raise BadInput(
                f"model.head_dim={self.head_dim} must be even, because RoPE rotates pairs."
            )
        if (self.q_lora_rank or self.rope_head_dim) and not self.kv_lora_rank:
            raise BadInput(
                "model.q_lora_rank and model.rope_head_dim need model.kv_lora_rank, "
                "for latent attention."
            )
        if not 0 <= self.rope_share <= 1:
            raise BadInput(f"model.rope_share={self.rope_share} must be from 0 to 1.")
        if self.attention_gate and self.kv_lora_rank:
            raise BadInput(
                "model.attention_gate=true is not modelled for latent attention. "
                "Set it to false, or model.kv_lora_rank=null."
            )

    def _check_indexer(self) -> None:
        if self.index_topk is None:
            return
        require_positive("model", **self._settings("index_heads", "index_head_dim"))
        if not self.kv_lora_rank:
            raise BadInput(
                f"model.index_topk={self.index_topk} needs model.kv_lora_rank, since sparse "
                "attention is a kind of latent attention."
            )

    def _check_experts(self) -> None:
        if self.moe_latent and not self.experts:
            raise BadInput(f"model.moe_latent={self.moe_latent} needs model.experts.")
        if self.shared_expert_gate and not self.shared_expert_ffn_hidden:
            raise BadInput("model.shared_expert_gate=true needs model.shared_expert_ffn_hidden.")
        if self.experts_per_token > self.experts:
            raise BadInput(
                f"model.experts_per_token={self.experts_per_token} is above "
                f"model.experts={self.experts}."
            )
        if self.experts and self.dense_layers >= self.layers:
            raise BadInput(
                f"model.dense_layers={self.dense_layers} leaves none of {self.layers} layers "
                "for experts."
            )
        if self.expert_groups_per_token > self.expert_groups:
            raise BadInput(
                f"model.expert_groups_per_token={self.expert_groups_per_token} is above "
                f"model.expert_groups={self.expert_groups}."
            )

    def _settings(self, *names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    @property
    def pattern(self) -> str:
        """The letters of its blocks, which follow from the other keys if it has no pattern."""
        if self.layer_pattern:
            return self.layer_pattern
        dense_layers = self.dense_layers if self.experts else self.layers
        expert_layers = self.layers - dense_layers
        return (ATTENTION + MLP) * dense_layers + (ATTENTION + EXPERTS) * expert_layers

    def has(self, letter: str) -> bool:
        """Return whether it has the block that this letter stands for."""
        if self.layer_pattern:
            return letter in self.layer_pattern
        if letter == MLP:
            return bool(self.dense_layers or not self.experts)
        return letter == ATTENTION or (letter == EXPERTS and bool(self.experts))

    @cached_property
    def profiled(self) -> Profile | None:
        """The profile, if the model has one and still has the sizes at which it was taken."""
        profile = parse_profile(self.profile) if self.profile else None
        return profile if profile and not profile.changed_keys(Model, vars(self)) else None

    @property
    def max_position_embeddings(self) -> int | None:
        """The longest context that its config.json states. A preset has none."""
        config = self.profiled.config if self.profiled else {}
        stated = (config.get("text_config") or config).get("max_position_embeddings")
        return stated if isinstance(stated, int) and stated > 0 else None

    @property
    def kind(self) -> ModelKind:
        """Whether it is a decoder, an encoder, both, or a model of images."""
        return self.profiled.kind if self.profiled else "decoder"

    @property
    def stack(self) -> Stack:
        """Its blocks, by formula wherever there is one."""
        return self.stack_in("generic")

    def stack_in(self, model_code: ModelCode) -> Stack:
        """Return its blocks as they are when that code runs them."""
        return stack_of(self, model_code) if self.profile else flat_stack(self)

    @property
    def parameters(self) -> int:
        """The number of parameters."""
        return self.stack.parameters

    def flops_per_token(self, seq_len: int, *, frozen: bool = False) -> int:
        """Return the model FLOPs of one forward and one backward pass."""
        training = ADAPTER_TRAINING if frozen else FULL_TRAINING
        return training.flops_per_token(self.stack, seq_len)

    @property
    def query_width(self) -> int:
        """The elements of one token's queries."""
        return self.heads * (self.head_dim + self.rope_head_dim)

    @property
    def kv_width(self) -> int:
        """The elements of one token's values."""
        return self.kv_heads * (self.v_head_dim or self.head_dim)

    @property
    def suits_flash_window(self) -> bool:
        """Whether FlashAttention's own sliding window takes this model's heads."""
        attention = block_of(self, ATTENTION, self.sliding_window)
        return isinstance(attention, Attention) and attention.suits_flash_window

    @property
    def mlp_inputs(self) -> int:
        """How many matrices widen an MLP's input: gate and up, or up alone."""
        return 2 if self.gated_mlp else 1

    @property
    def expert_layers(self) -> int:
        """How many layers have experts."""
        return self.pattern.count(EXPERTS)

    @property
    def routes_by_group(self) -> bool:
        """Whether groups limit a token's experts.

        A group is scored by its best two experts, and a reduced model may have too few for that.
        """
        group_size, left_over = divmod(self.experts, self.expert_groups)
        allowed = group_size * self.expert_groups_per_token
        return not left_over and group_size > 1 and self.experts_per_token <= allowed < self.experts

    def window_of(self, layer: int) -> int | None:
        """Return a layer's sliding window, or None. Only layers with attention are numbered."""
        layers = self.layer_pattern.count(ATTENTION) if self.layer_pattern else self.layers
        is_full = layer in evenly_spread(self.full_attention_layers, max(1, layers))
        return None if is_full else self.sliding_window
