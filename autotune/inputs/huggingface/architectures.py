"""Map the config.json of each supported architecture to the keys of the `model` section.

A key's default here is that of the architecture's config class in transformers. To support another
architecture, write a function and add it to `ARCHITECTURES`.
"""

from collections.abc import Callable

from autotune.inputs.huggingface.common_fields import (
    Fields,
    attention_bias_fields,
    every_nth_layer,
    expert_fields,
    llama_fields,
    rope_theta,
    window_fields,
)
from autotune.inputs.huggingface.hub_config import HubConfig


def _llama(config: HubConfig) -> Fields:
    return {
        **llama_fields(config),
        **attention_bias_fields(config),
        "mlp_bias": config.get("mlp_bias", bool, False),
    }


def _mistral(config: HubConfig) -> Fields:
    return {
        **llama_fields(config),
        "kv_heads": config.nullable("num_key_value_heads", 8),
        **window_fields(config, config.nullable("sliding_window", 4096)),
    }


def _mixtral(config: HubConfig) -> Fields:
    return {
        **llama_fields(config, norm_eps=1e-5),
        "kv_heads": config.nullable("num_key_value_heads", 8),
        "rope_theta": rope_theta(config, 1_000_000.0),
        **window_fields(config, config.get("sliding_window", int, None)),
        **expert_fields(config, ("num_local_experts", "num_experts"), "intermediate_size"),
    }


def _phi3(config: HubConfig) -> Fields:
    return {
        **llama_fields(config, norm_eps=1e-5),
        **window_fields(config, config.get("sliding_window", int, None)),
    }


def _qwen_family(config: HubConfig, *, is_moe: bool = False) -> Fields:
    window = None
    if config.get("use_sliding_window", bool, False):
        window = config.nullable("sliding_window", 4096)
    # A dense Qwen's first layers have full attention. One with experts has the window in all.
    full_layers = 0 if is_moe else config.get("max_window_layers", int, 28)
    return {
        **llama_fields(config),
        "kv_heads": config.nullable("num_key_value_heads", 4 if is_moe else 32),
        **window_fields(config, window, range(full_layers)),
    }


def _qwen2(config: HubConfig) -> Fields:
    return _qwen_family(config) | {"qkv_bias": True}


def _qwen3(config: HubConfig) -> Fields:
    return {
        **_qwen_family(config),
        **attention_bias_fields(config),
        "head_dim": config.get("head_dim", int, 128),
        "qk_norm": "per_head",
    }


def _qwen3_moe(config: HubConfig) -> Fields:
    dense_layers = sorted(config.get("mlp_only_layers", list[int], []))
    dense_layers_come_first = dense_layers == list(range(len(dense_layers)))
    if config.get("decoder_sparse_step", int, 1) != 1 or not dense_layers_come_first:
        raise config.unsupported("dense layers among the layers with experts")
    return {
        **_qwen_family(config, is_moe=True),
        **attention_bias_fields(config),
        **expert_fields(config, ("num_experts", "num_local_experts"), "moe_intermediate_size"),
        "qk_norm": "per_head",
        "dense_layers": len(dense_layers),
        "normalized_routing": config.get("norm_topk_prob", bool, False),
    }


def _olmo_family(config: HubConfig) -> Fields:
    return {
        **llama_fields(config, norm_eps=1e-5),
        **attention_bias_fields(config),
        "qk_norm": "full_width",
    }


def _olmo2(config: HubConfig) -> Fields:
    return _olmo_family(config) | {"pre_norms": False, "post_norms": True}


def _olmoe(config: HubConfig) -> Fields:
    return {
        **_olmo_family(config),
        **expert_fields(config, ("num_experts", "num_local_experts"), "intermediate_size"),
        "normalized_routing": config.get("norm_topk_prob", bool, False),
    }


def _deepseek_v3(config: HubConfig) -> Fields:
    head_dim = config.get("qk_nope_head_dim", int)
    if config.get("v_head_dim", int) != head_dim:
        raise config.unsupported("a v_head_dim other than its qk_nope_head_dim")
    if config.get("attention_bias", bool, False) or config.get("moe_layer_freq", int, 1) != 1:
        raise config.unsupported("attention_bias, or dense layers among the layers with experts")
    experts = expert_fields(config, ("n_routed_experts",), "moe_intermediate_size")
    shared_experts = config.get("n_shared_experts", int, 1)
    groups = config.nullable("n_group", 8) or 1
    return {
        **llama_fields(config),
        **experts,
        "kv_heads": None,
        "head_dim": head_dim,
        "rope_head_dim": config.get("qk_rope_head_dim", int),
        "kv_lora_rank": config.get("kv_lora_rank", int),
        "q_lora_rank": config.nullable("q_lora_rank", 1536),
        "shared_expert_ffn_hidden": shared_experts * experts["expert_ffn_hidden"],
        "dense_layers": config.get("first_k_dense_replace", int),
        "router": "sigmoid",
        "normalized_routing": config.get("norm_topk_prob", bool, True),
        "routing_scale": config.get("routed_scaling_factor", float, 2.5),
        "expert_groups": groups,
        "expert_groups_per_token": min(groups, config.nullable("topk_group", 4) or 1),
    }


def _gpt_oss(config: HubConfig) -> Fields:
    full_layers = every_nth_layer(config, 2)
    return {
        **llama_fields(config, norm_eps=1e-5),
        **attention_bias_fields(config, default=True),
        **window_fields(config, config.nullable("sliding_window", 128), full_layers),
        **expert_fields(config, ("num_local_experts",), "intermediate_size"),
        "kv_heads": config.nullable("num_key_value_heads", 8),
        "head_dim": config.get("head_dim", int, 64),
        "activation": "clamped_swiglu",
        "rope_theta": rope_theta(config, 150_000.0),
        "mlp_bias": True,
        "attention_sinks": True,
    }


def _gemma3(config: HubConfig) -> Fields:
    # Published configs leave out whatever is the default.
    config = config.with_defaults(
        vocab_size=262_208, num_attention_heads=8, num_key_value_heads=4, head_dim=256
    )
    full_layers = every_nth_layer(config, config.get("sliding_window_pattern", int, 6))
    return {
        **llama_fields(config, tied=True),
        **attention_bias_fields(config),
        **window_fields(config, config.nullable("sliding_window", 4096), full_layers),
        "activation": config.activation("hidden_activation", "gelu_pytorch_tanh"),
        "qk_norm": "per_head",
        "post_norms": True,
        "approximate": (
            "its scales on embeddings and queries and its second RoPE base, which cost nothing, "
            "are absent"
        ),
    }


def _gpt2(config: HubConfig) -> Fields:
    if config.get("add_cross_attention", bool, False):
        raise config.unsupported("add_cross_attention=true")
    hidden = config.first_of(("hidden_size", "n_embd"), int)
    positions = config.get("max_position_embeddings", int, config.get("n_positions", int, 1024))
    return {
        "layers": config.first_of(("num_hidden_layers", "n_layer"), int),
        "hidden": hidden,
        "heads": config.first_of(("num_attention_heads", "n_head"), int),
        "ffn_hidden": config.get("n_inner", int, 4 * hidden),
        "vocab": config.get("vocab_size", int),
        "gated_mlp": False,
        "activation": config.activation("activation_function", "gelu_new"),
        "norm": "layernorm",
        "norm_eps": config.get("layer_norm_epsilon", float, 1e-5),
        "qkv_bias": True,
        "out_bias": True,
        "mlp_bias": True,
        "tied_embeddings": config.get("tie_word_embeddings", bool, True),
        "learned_positions": positions,
    }


# These are keyed by `model_type`.
ARCHITECTURES: dict[str, Callable[[HubConfig], Fields]] = {
    "llama": _llama,
    "mistral": _mistral,
    "mixtral": _mixtral,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "olmo2": _olmo2,
    "olmoe": _olmoe,
    "deepseek_v3": _deepseek_v3,
    "gpt_oss": _gpt_oss,
    "gemma3_text": _gemma3,
    "gpt2": _gpt2,
}
# Each of these model types has the layers of one above.
MODEL_TYPE_ALIASES = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
    "kimi_k2": "deepseek_v3",
}
