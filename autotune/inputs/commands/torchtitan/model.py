"""Read the `model` section from torchtitan's config of a model, or from its name and flavor."""

from collections.abc import Iterator
from typing import Any

from autotune.inputs.commands.torchtitan.probe import TYPE
from autotune.inputs.config.presets import find_presets
from autotune.inputs.files import read_mapping

Tree = dict[str, Any]

KNOWN_MODELS = ("Llama3Model", "Qwen3Model", "DeepSeekV3Model", "GptOssModel")
PRESET_ALIASES = {"deepseek-v3-671b": "deepseek-v3"}
ATTENTION_VARIANTS = ("_flex", "_varlen")


def preset_section(name: object, flavor: object) -> dict[str, Any] | None:
    """Return our preset of the model that a TOML file names, if there is one."""
    preset = f"{name}-{flavor}".lower()
    for variant in ATTENTION_VARIANTS:
        preset = preset.removesuffix(variant)
    preset = preset.replace("_", "-")
    found = find_presets()["model"].get(PRESET_ALIASES.get(preset, preset))
    return read_mapping(found.path) if found else None


def model_section(spec: Tree) -> dict[str, Any] | None:
    """Return the model in a resolved `model_spec`, or None if its layers are of an unknown kind."""
    model = spec.get("model") or {}
    family = str(model.get(TYPE)).removesuffix(".Config").removeprefix("Frozen")  # as under LoRA
    if family not in KNOWN_MODELS:
        return None
    try:
        layers = model["layers"]
        section = {
            "name": f"{spec['name']}-{spec['flavor']}".lower(),
            "layers": len(layers),
            "hidden": model["dim"],
            "vocab": model["vocab_size"],
            "norm_eps": model["norm"]["eps"],
            "tied_embeddings": model["enable_weight_tying"],
            **_attention(layers),
            **_mlps(layers),
        }
    except (KeyError, TypeError, IndexError):  # another release, with other fields
        return None
    if family == "GptOssModel":
        section |= {"activation": "clamped_swiglu", "attention_sinks": True, "mlp_bias": True}
        section |= {"qkv_bias": True, "out_bias": True}
    if model.get("mtp_layers"):
        section["approximate"] = "its layers for multi-token prediction are left out"
    return section


def parts_of(tree: object) -> Iterator[Tree]:
    """Yield every config in a tree of them."""
    if isinstance(tree, dict):
        yield tree
        tree = list(tree.values())
    if isinstance(tree, list):
        for part in tree:
            yield from parts_of(part)


def _attention(layers: list[Tree]) -> dict[str, Any]:
    attention = layers[0]["attention"]
    section = {"heads": attention["n_heads"], "rope_theta": attention["rope"]["theta"]}
    if "kv_lora_rank" in attention:
        return section | {
            "head_dim": attention["qk_nope_head_dim"],
            "rope_head_dim": attention["qk_rope_head_dim"],
            "kv_lora_rank": attention["kv_lora_rank"],
            "q_lora_rank": attention["q_lora_rank"] or None,
        }
    windows = [layer["attention"].get("sliding_window_size") for layer in layers]
    if any(windows):
        section["sliding_window"] = max(filter(None, windows))
        section["full_attention_layers"] = windows.count(None)
    return section | {
        "kv_heads": attention["n_kv_heads"],
        "head_dim": attention["head_dim"],
        "qk_norm": "per_head" if attention.get("qk_norm") else "none",
    }


def _mlps(layers: list[Tree]) -> dict[str, Any]:
    dense = [layer["feed_forward"] for layer in layers if not layer.get("moe")]
    section = {"ffn_hidden": _width(dense[0])} if dense else {}
    moe = layers[-1].get("moe")
    if not moe:
        return section
    router, shared = moe["router"], moe["shared_experts"]
    return section | {
        "experts": moe["num_experts"],
        "experts_per_token": router["top_k"],
        "expert_ffn_hidden": moe["routed_experts"]["inner_experts"]["hidden_dim"],
        "shared_expert_ffn_hidden": _width(shared) if shared else 0,
        "dense_layers": len(dense),
        "router": router["score_func"],
        "normalized_routing": router["route_norm"],
        "routing_scale": router["route_scale"],
        "expert_groups": router["num_expert_groups"] or 1,
        "expert_groups_per_token": router["num_limited_groups"] or 1,
    }


def _width(mlp: Tree) -> Any:
    return mlp["w2"]["in_features"]
