"""The Hugging Face architectures that can be priced. A default is that of the config's class in transformers."""

from collections.abc import Callable
from typing import Any

from autotune.inputs.huggingface.hub_config import HubConfig
from autotune.schema.errors import BadInput
from autotune.schema.model import evenly_spread

Fields = dict[str, Any]


def _llama_family(config: HubConfig, *, norm_eps: float = 1e-6, tied: bool = False) -> Fields:
    return {
        "layers": config.get("num_hidden_layers", int),
        "hidden": config.get("hidden_size", int),
        "heads": config.get("num_attention_heads", int),
        "kv_heads": config.get("num_key_value_heads", int, None),
        "head_dim": config.get("head_dim", int, None),
        "ffn_hidden": config.get("intermediate_size", int),
        "vocab": config.get("vocab_size", int),
        "activation": config.activation("hidden_act", "silu"),
        "norm_eps": config.get("rms_norm_eps", float, norm_eps),
        "tied_embeddings": config.get("tie_word_embeddings", bool, tied),
        "rope_theta": _rope_theta(config, 10_000.0),
    }


def _rope_theta(config: HubConfig, default: float) -> Any:
    return config.get("rope_parameters", dict, {}).get("rope_theta") or config.get(
        "rope_theta", float, default
    )


def _attention_bias(config: HubConfig, default: bool = False) -> Fields:
    return dict.fromkeys(("qkv_bias", "out_bias"), config.get("attention_bias", bool, default))


def _window(config: HubConfig, size: int | None, usually_full: range = range(0)) -> Fields:
    """`usually_full` are the layers without the window where the config does not list them."""
    kinds, layers = config.get("layer_types", list[str], None), config.get("num_hidden_layers", int)
    if kinds and (others := set(kinds) - {"full_attention", "sliding_attention"}):
        raise config.unsupported(f"layer_types with {', '.join(sorted(others))}")
    full = (
        [layer for layer, kind in enumerate(kinds) if kind == "full_attention"]
        if kinds
        else usually_full[:layers]
    )
    if size is None or len(full) >= layers:
        return {}
    fields: Fields = {"sliding_window": size, "full_attention_layers": len(full)}
    if list(full) != list(evenly_spread(len(full), layers)):
        fields["approximate"] = (
            "its layers with full attention are spread evenly, and not where the config has them"
        )
    return fields


def _every(interval: int, config: HubConfig) -> range:
    return range(interval - 1, config.get("num_hidden_layers", int), max(1, interval))


def _experts(config: HubConfig, count_keys: tuple[str, ...], width_key: str) -> Fields:
    return {
        "experts": config.first(count_keys, int),
        "experts_per_token": config.first(("num_experts_per_tok", "experts_per_token"), int),
        "expert_ffn_hidden": config.get(width_key, int),
    }


def _llama(config: HubConfig) -> Fields:
    return (
        _llama_family(config)
        | _attention_bias(config)
        | {"mlp_bias": config.get("mlp_bias", bool, False)}
    )


def _mistral(config: HubConfig) -> Fields:
    kv_heads = {"kv_heads": config.nullable("num_key_value_heads", 8)}
    return (
        _llama_family(config) | kv_heads | _window(config, config.nullable("sliding_window", 4096))
    )


def _mixtral(config: HubConfig) -> Fields:
    return {
        **_llama_family(config, norm_eps=1e-5),
        "kv_heads": config.nullable("num_key_value_heads", 8),
        "rope_theta": _rope_theta(config, 1_000_000.0),
        **_window(config, config.get("sliding_window", int, None)),
        **_experts(config, ("num_local_experts", "num_experts"), "intermediate_size"),
    }


def _phi3(config: HubConfig) -> Fields:
    return _llama_family(config, norm_eps=1e-5) | _window(
        config, config.get("sliding_window", int, None)
    )


def _qwen_family(config: HubConfig, kv_heads: int = 32, full_layers: int = 28) -> Fields:
    size = (
        config.nullable("sliding_window", 4096)
        if config.get("use_sliding_window", bool, False)
        else None
    )
    window = _window(
        config, size, range(full_layers and config.get("max_window_layers", int, full_layers))
    )
    return (
        _llama_family(config)
        | {"kv_heads": config.nullable("num_key_value_heads", kv_heads)}
        | window
    )


def _qwen2(config: HubConfig) -> Fields:
    return _qwen_family(config) | {"qkv_bias": True}


def _qwen3(config: HubConfig) -> Fields:
    own = {"head_dim": config.get("head_dim", int, 128), "qk_norm": "per_head"}
    return _qwen_family(config) | _attention_bias(config) | own


def _qwen3_moe(config: HubConfig) -> Fields:
    dense = sorted(config.get("mlp_only_layers", list[int], []))
    if config.get("decoder_sparse_step", int, 1) != 1 or dense != list(range(len(dense))):
        raise config.unsupported("dense layers among the layers with experts")
    return {
        **_qwen_family(config, kv_heads=4, full_layers=0),
        **_attention_bias(config),
        **_experts(config, ("num_experts", "num_local_experts"), "moe_intermediate_size"),
        "qk_norm": "per_head",
        "dense_layers": len(dense),
        "normalized_routing": config.get("norm_topk_prob", bool, False),
    }


def _olmo_family(config: HubConfig) -> Fields:
    return (
        _llama_family(config, norm_eps=1e-5) | _attention_bias(config) | {"qk_norm": "full_width"}
    )


def _olmo2(config: HubConfig) -> Fields:
    return _olmo_family(config) | {"pre_norms": False, "post_norms": True}


def _olmoe(config: HubConfig) -> Fields:
    return {
        **_olmo_family(config),
        **_experts(config, ("num_experts", "num_local_experts"), "intermediate_size"),
        "normalized_routing": config.get("norm_topk_prob", bool, False),
    }


def _deepseek_v3(config: HubConfig) -> Fields:
    head_dim = config.get("qk_nope_head_dim", int)
    if config.get("v_head_dim", int) != head_dim:
        raise config.unsupported("a v_head_dim other than its qk_nope_head_dim")
    if config.get("attention_bias", bool, False) or config.get("moe_layer_freq", int, 1) != 1:
        raise config.unsupported("attention_bias, or dense layers among the layers with experts")
    experts = _experts(config, ("n_routed_experts",), "moe_intermediate_size")
    return {
        **_llama_family(config),
        **experts,
        "kv_heads": None,
        "head_dim": head_dim,
        "rope_head_dim": config.get("qk_rope_head_dim", int),
        "kv_lora_rank": config.get("kv_lora_rank", int),
        "q_lora_rank": config.nullable("q_lora_rank", 1536),
        "shared_expert_ffn_hidden": config.get("n_shared_experts", int, 1)
        * experts["expert_ffn_hidden"],
        "dense_layers": config.get("first_k_dense_replace", int),
        "router": "sigmoid",
        "normalized_routing": config.get("norm_topk_prob", bool, True),
        "routing_scale": config.get("routed_scaling_factor", float, 2.5),
        "expert_groups": (groups := config.nullable("n_group", 8) or 1),
        "expert_groups_per_token": min(groups, config.nullable("topk_group", 4) or 1),
    }


def _gpt_oss(config: HubConfig) -> Fields:
    return {
        **_llama_family(config, norm_eps=1e-5),
        **_attention_bias(config, default=True),
        **_window(config, config.nullable("sliding_window", 128), _every(2, config)),
        **_experts(config, ("num_local_experts",), "intermediate_size"),
        "kv_heads": config.nullable("num_key_value_heads", 8),
        "head_dim": config.get("head_dim", int, 64),
        "activation": "clamped_swiglu",
        "rope_theta": _rope_theta(config, 150_000.0),
        "mlp_bias": True,
        "attention_sinks": True,
    }


def _gemma3(config: HubConfig) -> Fields:
    # Published configs leave out whatever is the default.
    config = config.with_defaults(
        vocab_size=262_208, num_attention_heads=8, num_key_value_heads=4, head_dim=256
    )
    full_layers = _every(config.get("sliding_window_pattern", int, 6), config)
    return {
        **_llama_family(config, tied=True),
        **_attention_bias(config),
        **_window(config, config.nullable("sliding_window", 4096), full_layers),
        "activation": config.activation("hidden_activation", "gelu_pytorch_tanh"),
        "qk_norm": "per_head",
        "post_norms": True,
        "approximate": "its scales on embeddings and queries and its second RoPE base, which cost nothing, are absent",
    }


def _gpt2(config: HubConfig) -> Fields:
    if config.get("add_cross_attention", bool, False):
        raise config.unsupported("add_cross_attention=true")
    hidden = config.first(("hidden_size", "n_embd"), int)
    return {
        "layers": config.first(("num_hidden_layers", "n_layer"), int),
        "hidden": hidden,
        "heads": config.first(("num_attention_heads", "n_head"), int),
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
        "learned_positions": config.get(
            "max_position_embeddings", int, config.get("n_positions", int, 1024)
        ),
    }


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
SAME_LAYERS = {
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
    "kimi_k2": "deepseek_v3",
}


def model_fields(config: HubConfig) -> Fields:
    model_type = config.get("model_type", str)
    if architecture := ARCHITECTURES.get(SAME_LAYERS.get(model_type, model_type)):
        return architecture(config)
    raise BadInput(
        f"model={config.source} is a {model_type}, which cannot be priced. The nearest architecture that can is "
        f"{_nearest_architecture(config, model_type)}. To price it as that, start from a preset and set its sizes, "
        f"such as model.layers=. Supported: {', '.join(ARCHITECTURES)}."
    )


def _nearest_architecture(config: HubConfig, model_type: str) -> str:
    stated = {key for key, value in config.values.items() if value}
    if "kv_lora_rank" in stated:
        return "deepseek_v3"
    if stated & {"num_experts", "num_local_experts", "n_routed_experts"}:
        return "qwen3_moe" if "moe_intermediate_size" in stated else "mixtral"
    for family, relative in {
        "gemma": "gemma3_text",
        "qwen": "qwen3",
        "olmo": "olmo2",
        "phi": "phi3",
    }.items():
        if family in model_type:
            return relative
    return "llama" if "rms_norm_eps" in stated else "gpt2"
