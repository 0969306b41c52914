"""These flags describe the model to Megatron, whatever the recipe."""

from autotune.frameworks.megatron.hybrid import layers_in_megatron, scan_flags
from autotune.frameworks.megatron.keys import Flags
from autotune.schema.layer_pattern import ATTENTION
from autotune.schema.model import Model

ACTIVATION_FLAGS: dict[str, Flags] = {
    "silu": {"swiglu": True},
    "gelu": {"no-bias-gelu-fusion": True},
    "relu2": {"squared-relu": True},
    "clamped_swiglu": {
        "quick-geglu": True,
        "activation-func-clamp-value": 7.0,
        "glu-linear-offset": 1.0,
    },
}


def model_flags(model: Model, seq_len: int) -> Flags:
    """Return the flags of the architecture."""
    return {**_sizes(model, seq_len), **_attention(model), **scan_flags(model), **_experts(model)}


def positions(model: Model) -> str:
    """Return Megatron's name for the model's position embedding."""
    if model.learned_positions:
        return "learned_absolute"
    return "rope" if model.rope_share and model.has(ATTENTION) else "none"


def has_constant_weights(model: Model) -> bool:
    """Return whether a token's one expert always has weight 1, which Megatron refuses."""
    return model.experts_per_token == 1 and model.normalized_routing and model.router == "softmax"


def _sizes(model: Model, seq_len: int) -> Flags:
    has_rope = positions(model) == "rope"
    return {
        "num-layers": layers_in_megatron(model, model.layers),
        "mtp-num-layers": model.mtp_layers or None,
        "hidden-size": model.hidden,
        "ffn-hidden-size": model.ffn_hidden or model.expert_ffn_hidden or None,
        "vocab-size": model.vocab,
        "untie-embeddings-and-output-weights": not model.tied_embeddings,
        **ACTIVATION_FLAGS.get(model.activation, {}),
        "normalization": {"rmsnorm": "RMSNorm", "layernorm": "LayerNorm"}[model.norm],
        "norm-epsilon": model.norm_eps,
        "disable-bias-linear": not model.mlp_bias,
        "add-qkv-bias": model.qkv_bias,
        "position-embedding-type": positions(model),
        "max-position-embeddings": model.learned_positions or seq_len,
        "rotary-base": round(model.rope_theta) if has_rope else None,
        "rotary-percent": model.rope_share if has_rope and model.rope_share < 1 else None,
    }


def _attention(model: Model) -> Flags:
    if not model.has(ATTENTION):
        # Megatron asks for heads all the same, and for tp to divide them.
        return {"num-attention-heads": model.mamba_groups or model.delta_key_heads or model.hidden}
    values: Flags = {
        "num-attention-heads": model.heads,
        "kv-channels": model.head_dim,
        "qk-layernorm": model.qk_norm == "per_head" or bool(model.kv_lora_rank),
        "softmax-type": "learnable" if model.attention_sinks else None,
        "attention-output-gate": model.attention_gate,
    }
    if model.kv_lora_rank:
        return values | {
            "multi-latent-attention": True,
            "q-lora-rank": model.q_lora_rank,
            "kv-lora-rank": model.kv_lora_rank,
            "qk-head-dim": model.head_dim,
            "qk-pos-emb-head-dim": model.rope_head_dim,
            "v-head-dim": model.v_head_dim or model.head_dim,
            "rope-type": "rope",
            "no-rope-fusion": True,  # latent attention fuses only YaRN
        }
    if model.kv_heads < model.heads:
        values |= {"group-query-attention": True, "num-query-groups": model.kv_heads}
    if model.sliding_window:
        # Megatron's window does not count the token itself.
        values["window-size"] = f"{model.sliding_window - 1},0"
        windowed = ["1" if model.window_of(layer) else "0" for layer in range(model.layers)]
        if "0" in windowed:
            values["window-attn-skip-freq"] = f"[{','.join(windowed)}]"
    return values


def _experts(model: Model) -> Flags:
    if not model.experts:
        return {}
    values: Flags = {
        "num-experts": model.experts,
        "moe-ffn-hidden-size": model.expert_ffn_hidden,
        "moe-shared-expert-intermediate-size": model.shared_expert_ffn_hidden or None,
        "moe-shared-expert-gate": model.shared_expert_gate,
        "moe-latent-size": model.moe_latent,
    }
    if model.dense_layers and not model.layer_pattern:
        values["moe-layer-freq"] = f"[0]*{model.dense_layers}+[1]*{model.expert_layers}"
    values |= {
        "moe-router-topk": model.experts_per_token,
        "moe-router-score-function": model.router,
        "moe-router-pre-softmax": not model.normalized_routing or has_constant_weights(model),
    }
    if model.routing_scale != 1:
        values["moe-router-topk-scaling-factor"] = model.routing_scale
    if model.routes_by_group:
        values["moe-router-num-groups"] = model.expert_groups
        values["moe-router-group-topk"] = model.expert_groups_per_token
    return values
