"""Read the parts of a config.json that several architectures have in common."""

from collections.abc import Sequence
from typing import Any

from autotune.inputs.huggingface.hub_config import HubConfig
from autotune.schema.model import evenly_spread

Fields = dict[str, Any]
"""Some keys of the `model` section, with their values."""


def llama_fields(config: HubConfig, *, norm_eps: float = 1e-6, tied: bool = False) -> Fields:
    """Return the fields of a Llama-style decoder. The arguments are its class's defaults."""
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
        "rope_theta": rope_theta(config, 10_000.0),
    }


def rope_theta(config: HubConfig, default: float) -> Any:
    """Return RoPE's base, which a config states either in `rope_parameters` or by itself."""
    nested = config.get("rope_parameters", dict, {}).get("rope_theta")
    return nested or config.get("rope_theta", float, default)


def attention_bias_fields(config: HubConfig, default: bool = False) -> Fields:
    """Return the fields that `attention_bias` sets."""
    has_bias = config.get("attention_bias", bool, default)
    return {"qkv_bias": has_bias, "out_bias": has_bias}


def expert_fields(config: HubConfig, count_keys: tuple[str, ...], width_key: str) -> Fields:
    """Return the fields of a mixture of experts, whose count and width are under these keys."""
    return {
        "experts": config.first_of(count_keys, int),
        "experts_per_token": config.first_of(("num_experts_per_tok", "experts_per_token"), int),
        "expert_ffn_hidden": config.get(width_key, int),
    }


def window_fields(
    config: HubConfig, window: int | None, default_full_layers: Sequence[int] = ()
) -> Fields:
    """Return the fields of sliding-window attention, or none if no layer has it.

    `default_full_layers` have full attention, unless the config lists its `layer_types`.
    """
    layer_types = config.get("layer_types", list[str], None)
    layers = config.get("num_hidden_layers", int)
    if layer_types:
        unknown = set(layer_types) - {"full_attention", "sliding_attention"}
        if unknown:
            raise config.unsupported(f"layer_types with {', '.join(sorted(unknown))}")
        full_layers = [layer for layer, kind in enumerate(layer_types) if kind == "full_attention"]
    else:
        full_layers = list(default_full_layers[:layers])
    if window is None or len(full_layers) >= layers:
        return {}

    fields: Fields = {"sliding_window": window, "full_attention_layers": len(full_layers)}
    if full_layers != list(evenly_spread(len(full_layers), layers)):
        fields["approximate"] = (
            "its layers with full attention are spread evenly, and not where the config has them"
        )
    return fields


def every_nth_layer(config: HubConfig, interval: int) -> range:
    """Return the last layer of each run of `interval` layers."""
    return range(interval - 1, config.get("num_hidden_layers", int), max(1, interval))
