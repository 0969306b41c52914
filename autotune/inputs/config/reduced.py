"""Apply `model.reduced=true`, which shrinks an architecture until it trains on a laptop."""

import math
from itertools import cycle, islice
from typing import Any

COUNTS = {
    "layers": 4,
    "heads": 8,
    "sliding_window": 32,
    "experts": 8,
    "dense_layers": 1,
    "mamba_heads": 8,
    "delta_key_heads": 4,
    "delta_value_heads": 8,
    "index_heads": 2,
    "index_topk": 32,
}
WIDTHS = {
    "hidden": 128,
    "head_dim": 16,
    "ffn_hidden": 256,
    "vocab": 1024,
    "expert_ffn_hidden": 64,
    "shared_expert_ffn_hidden": 64,
    "kv_lora_rank": 32,
    "q_lora_rank": 64,
    "rope_head_dim": 8,
    "v_head_dim": 32,
    "index_head_dim": 16,
    "moe_latent": 32,
    "mamba_head_dim": 32,
    "mamba_state": 16,
    "delta_key_dim": 16,
    "delta_value_dim": 16,
}
UPPER_LIMITS = {
    "experts_per_token": 2,
    "expert_groups": 4,
    "expert_groups_per_token": 2,
    "mtp_layers": 1,
}


def reduced(section: dict[str, Any], widening: int = 1) -> dict[str, Any]:
    """Return the `model` section with small sizes, and every width multiplied by `widening`.

    A part that the model lacks stays absent, and a size that is derived stays derived.
    """
    stated = {name: size for name, size in section.items() if isinstance(size, int) and size > 0}
    small = dict(section)
    for name, size in stated.items():
        if name in COUNTS:
            small[name] = COUNTS[name]
        elif name in WIDTHS:
            small[name] = WIDTHS[name] * widening
        elif name in UPPER_LIMITS:
            small[name] = min(size, UPPER_LIMITS[name])

    if "kv_heads" in stated:
        has_gqa = stated["kv_heads"] != stated.get("heads")
        small["kv_heads"] = COUNTS["heads"] // 2 if has_gqa else COUNTS["heads"]
    if "full_attention_layers" in stated and "layers" in stated:
        full_layers = COUNTS["layers"] * stated["full_attention_layers"] / stated["layers"]
        small["full_attention_layers"] = math.ceil(full_layers)
    if "mamba_groups" in stated:
        small["mamba_groups"] = math.gcd(stated["mamba_groups"], COUNTS["mamba_heads"] // 2)
    if isinstance(section.get("layer_pattern"), str) and section["layer_pattern"]:
        small |= _short_pattern(section["layer_pattern"], stated.get("layers"))
    small["name"] = f"{section.get('name', 'model')}-reduced"
    return small


def _short_pattern(pattern: str, layers: int | None) -> dict[str, Any]:
    """Return the keys of a few layers, among which is each kind that the pattern has."""
    size = 2 if layers and len(pattern) == 2 * layers else 1
    kinds = dict.fromkeys(pattern[at : at + size] for at in range(0, len(pattern), size))
    count = max(COUNTS["layers"], len(kinds))
    short = "".join(islice(cycle(kinds), count))
    return {"layer_pattern": short, "layers": count if layers else None, "dense_layers": 0}
