"""`model.reduced=true`: the same architecture, small enough to train on a laptop."""

from typing import Any

SIZES = {
    "layers": 4,
    "hidden": 128,
    "heads": 8,
    "head_dim": 16,
    "ffn_hidden": 256,
    "vocab": 1024,
    "sliding_window": 32,
    "experts": 8,
    "expert_ffn_hidden": 64,
    "shared_expert_ffn_hidden": 64,
    "dense_layers": 1,
    "kv_lora_rank": 32,
    "q_lora_rank": 64,
    "rope_head_dim": 8,
}
COUNTS = (
    "layers",
    "heads",
    "sliding_window",
    "experts",
    "dense_layers",
)  # the other sizes are widths
AT_MOST = {"experts_per_token": 2, "expert_groups": 4, "expert_groups_per_token": 2}


def reduced(section: dict[str, Any], widening: int = 1) -> dict[str, Any]:
    """A part that the model lacks stays absent, and a size that was derived stays derived."""
    stated = {
        name: value for name, value in section.items() if isinstance(value, int) and value > 0
    }
    sizes = {
        name: size * (1 if name in COUNTS else widening)
        for name, size in SIZES.items()
        if name in stated
    }
    small = section | sizes
    small |= {name: min(most, stated[name]) for name, most in AT_MOST.items() if name in stated}
    if "kv_heads" in stated:
        small["kv_heads"] = SIZES["heads"] // (
            1 if stated["kv_heads"] == stated.get("heads") else 2
        )
    if "full_attention_layers" in stated and "layers" in stated:
        small["full_attention_layers"] = -(
            -SIZES["layers"] * stated["full_attention_layers"] // stated["layers"]
        )
    return small | {"name": f"{section.get('name', 'model')}-reduced"}
