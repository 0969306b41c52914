"""Change a config's sizes, in whatever keys its model type has for them."""

from collections.abc import Mapping
from typing import Any

from .building import is_of_diffusers, resolved_config

Config = dict[str, Any]

# For each `model.*` key that can be changed, the names that configs have for it.
CONFIG_KEYS = {
    "layers": ("num_hidden_layers", "num_layers", "num_decoder_layers", "decoder_layers", "depth"),
    "hidden": ("hidden_size", "d_model", "embed_dim"),
    "heads": ("num_attention_heads", "num_heads", "decoder_attention_heads"),
    "kv_heads": ("num_key_value_heads", "num_kv_heads"),
    "head_dim": ("head_dim", "d_kv", "attention_head_dim"),
    "ffn_hidden": ("intermediate_size", "d_ff", "ffn_dim", "decoder_ffn_dim", "encoder_ffn_dim"),
    "vocab": ("vocab_size",),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts"),
    "experts_per_token": ("num_experts_per_tok", "top_k_experts"),
    "expert_ffn_hidden": ("moe_intermediate_size",),
    "learned_positions": ("max_position_embeddings",),
}
REDUCED_SIZES = {
    "layers": 4,
    "hidden": 128,
    "heads": 4,
    "kv_heads": 2,
    "head_dim": 32,
    "ffn_hidden": 256,
    "vocab": 1024,
    "experts": 8,
    "experts_per_token": 2,
    "expert_ffn_hidden": 64,
}
# The most that a reduced model has of sizes with no `model.*` key. They agree with those above.
KEYS_BY_REDUCED_SIZE = {
    1: ("first_k_dense_replace", "n_group", "topk_group"),
    2: ("num_single_layers", "linear_num_key_heads", "n_groups"),
    4: ("encoder_layers", "encoder_attention_heads", "index_n_heads", "linear_num_value_heads"),
    8: ("mamba_n_heads", "mamba_num_heads"),
    16: ("rotary_dim", "mamba_d_state", "ssm_state_size", "state_size"),
    32: (
        *("sliding_window", "chunk_size", "mamba_chunk_size", "hidden_size_per_layer_input"),
        *("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "index_topk"),
        *("linear_key_head_dim", "linear_value_head_dim"),
    ),
    64: (
        *("q_lora_rank", "index_head_dim", "moe_latent_size", "shared_intermediate_size"),
        *("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"),
    ),
    128: ("word_embed_proj_dim", "embedding_size", "out_hidden_size"),
    256: ("intermediate_size_mlp", "dense_intermediate_size", "mamba_d_ssm"),
    1024: ("vocab_size_per_layer_input",),
}
MAMBA_HEAD_KEYS = ("mamba_d_head", "mamba_head_dim")
TOKEN_ID_ENDINGS = ("_token_id", "_token_index")


def resized(config: Mapping[str, Any], sizes: Mapping[str, int]) -> Config:
    """Return the config with these values of `model.*` keys in its main stack."""
    if is_of_diffusers(config):
        return _with_sizes(dict(config), {}, sizes)
    resolved = resolved_config(config)
    values, text = resolved.to_dict(), resolved.get_text_config()
    for name in resolved.sub_configs:
        if getattr(resolved, name) is text:
            own = _with_sizes(values[name], text.attribute_map, sizes)
            return {**values, name: own}
    return _with_sizes(values, resolved.attribute_map, sizes)


def reduced(config: Mapping[str, Any]) -> Config:
    """Return the config with every stack small enough to train on a laptop."""
    if is_of_diffusers(config):
        sizes = {"layers": REDUCED_SIZES["layers"], "heads": REDUCED_SIZES["heads"]}
        small = _with_sizes(_capped(dict(config)), {}, sizes)
        width = small.get("num_attention_heads", 1) * small.get("attention_head_dim", 1)
        tied_to_width = small.keys() & {"caption_projection_dim", "cross_attention_dim"}
        return small | {key: width for key in tied_to_width if small[key]}
    return _reduced(resolved_config(config))


def _reduced(resolved: Any) -> Config:
    values: Config = resolved.to_dict()
    sizes = dict(REDUCED_SIZES)
    if values.get("num_key_value_heads") == values.get("num_attention_heads"):
        sizes["kv_heads"] = sizes["heads"]
    if "expand" in values and "num_heads" in values:  # Mamba-2's heads fill its inner width.
        sizes["heads"] = values["expand"] * sizes["hidden"] // sizes["head_dim"]
    values = _with_sizes(_capped(values), resolved.attribute_map, sizes)
    values |= {key: sizes["head_dim"] for key in MAMBA_HEAD_KEYS if key in values}
    for name in resolved.sub_configs:
        if getattr(resolved, name, None) is not None:
            values[name] = _reduced(getattr(resolved, name))
    # The special tokens move to the end of the smaller vocabulary.
    special = [key for key in values if key.endswith(TOKEN_ID_ENDINGS)]
    for place, key in enumerate(special, start=1):
        ids = values[key] if isinstance(values[key], list) else [values[key] or 0]
        if max(ids, default=0) >= sizes["vocab"]:
            values[key] = sizes["vocab"] - place
    return values


def _capped(values: Config) -> Config:
    capped = dict(values)
    for size, keys in KEYS_BY_REDUCED_SIZE.items():
        capped |= {key: min(size, values[key]) for key in keys if _is_a_size(values.get(key))}
    return capped


def _with_sizes(values: Config, aliases: Mapping[str, str], sizes: Mapping[str, int]) -> Config:
    values = dict(values)
    for name, size in sizes.items():
        keys = [aliases.get(key, key) for key in CONFIG_KEYS.get(name, ())]
        stated = [key for key in keys if _is_a_size(values.get(key))]
        if name == "layers":
            depths = [values[key] for key in stated] or [len(values.get("layers_block_type") or ())]
            values = _at_depth(values, depths[0], size) if depths[0] else values
        values |= dict.fromkeys(stated, size)
    return values


def _at_depth(values: Config, depth: int, new_depth: int) -> Config:
    """Return the config with each setting that has an entry for every layer at another depth."""
    lists = {
        key: entries
        for key, entries in values.items()
        if isinstance(entries, list) and len(entries) == depth > 1 and key != "architectures"
    }
    kinds = [repr(entries) for entries in zip(*lists.values(), strict=True)]
    # A shallow model keeps a layer of each kind, if it can. A deeper one repeats the pattern.
    by_priority = sorted(range(len(kinds)), key=lambda layer: kinds.index(kinds[layer]) < layer)
    kept = sorted(by_priority[:new_depth]) + [layer % depth for layer in range(depth, new_depth)]
    changed: Config = {key: [entries[layer] for layer in kept] for key, entries in lists.items()}
    if by_layer := values.get("per_layer_config"):
        by_number = {int(layer): own for layer, own in by_layer.items()}
        moved = {str(new): by_number.get(old) for new, old in enumerate(kept)}
        changed["per_layer_config"] = {layer: own for layer, own in moved.items() if own}
    return values | changed


def _is_a_size(value: Any) -> bool:
    return isinstance(value, int) and value > 0
