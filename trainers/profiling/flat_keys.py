"""Say what a model is in the flat `model.*` keys: all of it if they can, or else its main sizes."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from autotune.schema.errors import BadInput
from autotune.schema.layer_pattern import ATTENTION, DELTANET, EXPERTS, MAMBA, MLP
from autotune.schema.model import Model, evenly_spread
from autotune.schema.profile import FormulaRecord, LayerRecord
from autotune.schema.profile_blocks import NORMS

from .recognition import Keys, activation_of, first_stated

# The flat keys say all that these types compute, so the built-in trainer and Megatron can run them.
# Many others have the same weights, and scale, cap or rotate something in a way of their own.
FLAT_TYPES = {
    *("llama", "mistral", "mixtral", "phi3", "gpt2", "gpt_oss", "olmo2", "olmoe", "deepseek_v3"),
    *("qwen2", "qwen2_vl_text", "qwen2_5_vl_text", "gemma3_text"),
    *("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
    *("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "nemotron_h"),
}
GEMMA_DIFFERENCES = (
    "its scales on embeddings and queries and its second RoPE base, which cost nothing, are absent"
)
MOVED_WINDOWS = (
    "its layers with full attention are spread evenly, and not where the config has them"
)
POSITION_TABLES = ("wpe", "position_embeddings", "embed_positions", "positions_embed")
DROPOUT_KEYS = (
    *("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop", "resid_pdrop"),
    *("hidden_dropout", "hidden_dropout_prob", "dropout", "dropout_rate"),
)
MAIN_SIZES = (
    *("heads", "kv_heads", "head_dim", "ffn_hidden"),
    *("experts", "experts_per_token", "expert_ffn_hidden", "shared_expert_ffn_hidden"),
)


def shared_keys(decoder: nn.Module, layer: nn.Module, config: Any, hidden: int) -> Keys:
    """Return the keys that all of a stack's blocks read."""
    has_layernorm = any(isinstance(module, nn.LayerNorm) for module in layer.children())
    keys: Keys = {"hidden": hidden, "norm": "layernorm" if has_layernorm else "rmsnorm"}
    tables = (path for path, module in decoder.named_modules() if isinstance(module, nn.Embedding))
    positions = first_stated(config, "max_position_embeddings", "max_target_positions")
    if positions and any(path.endswith(POSITION_TABLES) for path in tables):
        keys["learned_positions"] = positions
    if dropout := _highest_dropout(config):
        keys["dropout"] = dropout
    return keys


def _highest_dropout(config: Any) -> float:
    rates = (getattr(config, key, None) for key in DROPOUT_KEYS)
    return max((rate for rate in rates if isinstance(rate, float) and rate < 1), default=0.0)


def main_sizes(layers: Sequence[LayerRecord], config: Any, keys: Keys) -> Keys:
    """Return the keys that the rules of parallelism read, beside the stack's own `keys`."""
    heads = first_stated(config, "num_attention_heads", "num_heads")
    heads = heads if isinstance(heads, int) and heads > 0 else 1
    pairs = max(1, min(keys["hidden"] // heads, 512) // 2)
    sizes = {"heads": heads, "kv_heads": heads, "head_dim": 2 * pairs}
    # Heads that no formula fits get the flat keys' own error.
    if getattr(config, "model_type", None) in FLAT_TYPES:
        sizes["kv_heads"] = first_stated(config, "num_key_value_heads", default=heads)
    sizes["ffn_hidden"] = max(
        (max(sides) for block in layers[-1]["blocks"] for sides in block["linears"].values()),
        default=keys["hidden"],
    )
    sizes |= {key: size for key, size in _block_keys(layers).items() if key in MAIN_SIZES}
    sizes["head_dim"] += sizes["head_dim"] % 2
    return keys | sizes | _dense_layers(layers, sizes)


def whole_description(
    layers: Sequence[LayerRecord], config: Any, keys: Keys, parameters: int
) -> Keys | None:
    """Return keys that describe the whole decoder, which has so many parameters, if any do."""
    if config.model_type not in FLAT_TYPES or activation_of(config) is None:
        return None
    keys = keys | _block_keys(layers)
    keys |= _dense_layers(layers, keys) | _window_keys(layers) | _numerics(config)
    if keys.get("experts"):
        keys |= _routing(config)
    letters = "".join(formula["letter"] for formula in _formulas(layers))
    if {MAMBA, DELTANET}.intersection(letters):
        keys |= {"layer_pattern": letters, "dense_layers": 0}
        keys.setdefault("ffn_hidden", 0)
    try:
        model = Model(**keys)
    except (BadInput, TypeError):  # A size is missing, since a block was not recognised.
        return None
    return keys if (model.pattern, model.parameters) == (letters, parameters) else None


def _formulas(layers: Sequence[LayerRecord]) -> list[FormulaRecord]:
    formulas = (block["formula"] for layer in layers for block in layer["blocks"])
    return [formula for formula in formulas if formula and formula["letter"] != NORMS]


def _block_keys(layers: Sequence[LayerRecord]) -> Keys:
    """Return the keys of the first block of each kind."""
    keys: Keys = {}
    for formula in reversed(_formulas(layers)):
        keys |= formula["keys"]
    return keys


def _dense_layers(layers: Sequence[LayerRecord], keys: Keys) -> Keys:
    if not keys.get("experts"):
        return {}
    letters = [{formula["letter"] for formula in _formulas([layer])} for layer in layers]
    dense_layers = sum(MLP in own and EXPERTS not in own for own in letters)
    return {"dense_layers": dense_layers} if dense_layers else {"ffn_hidden": 0}


def _window_keys(layers: Sequence[LayerRecord]) -> Keys:
    windows = [formula["window"] for formula in _formulas(layers) if formula["letter"] == ATTENTION]
    if not any(windows):
        return {}
    full_layers = [number for number, window in enumerate(windows) if window is None]
    keys: Keys = {
        "sliding_window": max(filter(None, windows)),
        "full_attention_layers": len(full_layers),
    }
    if full_layers != list(evenly_spread(len(full_layers), len(windows))):
        keys["approximate"] = MOVED_WINDOWS
    return keys


def _numerics(config: Any) -> Keys:
    """Return the keys that change what a layer computes, and not the shapes of its weights."""
    keys = {"norm_eps": first_stated(config, "rms_norm_eps", "layer_norm_epsilon")}
    if rope := getattr(config, "rope_parameters", None):
        keys["rope_theta"] = float(rope.get("full_attention", rope)["rope_theta"])
        keys["rope_share"] = float(rope.get("partial_rotary_factor", 1))
    if config.model_type == "phi3":  # The built-in trainer rotates whole heads, at the same cost.
        del keys["rope_share"]
    if config.model_type == "nemotron_h":
        keys["rope_share"] = 0.0
    if config.model_type == "olmo2":
        keys |= {"pre_norms": False, "post_norms": True}
    if config.model_type == "gemma3_text":
        keys |= {"post_norms": True, "approximate": GEMMA_DIFFERENCES}
    return keys


def _routing(config: Any) -> Keys:
    keys = {"normalized_routing": bool(getattr(config, "norm_topk_prob", True))}
    if config.model_type not in ("deepseek_v3", "nemotron_h"):
        return keys
    groups = config.n_group or 1
    return keys | {
        "router": "sigmoid",
        "routing_scale": float(config.routed_scaling_factor),
        "expert_groups": groups,
        "expert_groups_per_token": min(groups, config.topk_group or 1),
    }
