"""Apply `model.reduced=true`, which shrinks an architecture until it trains on a laptop."""

import math
from typing import Any

COUNTS = {"layers": 4, "heads": 8, "sliding_window": 32, "experts": 8, "dense_layers": 1}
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
}
UPPER_LIMITS = {"experts_per_token": 2, "expert_groups": 4, "expert_groups_per_token": 2}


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
    small["name"] = f"{section.get('name', 'model')}-reduced"
    return small
