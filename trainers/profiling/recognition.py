"""Recognise the blocks that have formulas, by their weights' shapes and their own attributes.

A recogniser returns the flat `model.*` keys that describe the module, or None.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from autotune.schema.errors import BadInput
from autotune.schema.profile import FormulaRecord
from autotune.schema.profile_blocks import formula_block

from .layers import count_parameters, linears_of

Keys = dict[str, Any]

# A formula stands for a module that differs from it by no more than a few norms and biases.
PARAMETER_TOLERANCE = 0.005
FUSED_QKV_NAMES = {"qkv_proj", "c_attn", "query_key_value", "Wqkv"}
OUTPUT_NAMES = {"o_proj", "out_proj", "c_proj", "dense"}
# The value of `model.activation` for each name that transformers has.
ACTIVATIONS = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}
ACTIVATION_KEYS = ("hidden_activation", "mlp_hidden_act", "hidden_act", "activation_function")
EXPERTS_PER_TOKEN_KEYS = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k", "top_k")


def recognise(module: nn.Module, config: Any, shared: Keys) -> FormulaRecord | None:
    """Return the formula for a module, if there is one. `shared` are the keys of all blocks."""
    parameters = count_parameters(module)
    for letter, recogniser in RECOGNISERS.items():
        keys = recogniser(module, config, shared["hidden"])
        if keys is None:
            continue
        formula: FormulaRecord = {
            "letter": letter,
            "keys": keys,
            "window": None,
            "has_gpu_kernel": False,
        }
        try:
            block = formula_block(formula, shared)
        except BadInput:
            continue
        if abs(block.parameters - parameters) <= PARAMETER_TOLERANCE * parameters:
            formula["has_gpu_kernel"] = block.kernel_package is not None
            return formula
    return None


def first_stated(owner: Any, *names: str, default: Any = None) -> Any:
    """Return the first of these attributes that a config or a module has, and that is not None."""
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if value is not None), default)


def activation_of(config: Any) -> str | None:
    """Return the MLP's activation function as `model.activation` spells it, if it has a name."""
    if config.model_type == "gpt_oss":
        return "clamped_swiglu"
    return ACTIVATIONS.get(str(first_stated(config, *ACTIVATION_KEYS)))


def _attention(module: Any, config: Any, hidden: int) -> Keys | None:
    if not getattr(module, "is_causal", False):
        return None
    if hasattr(module, "kv_lora_rank"):
        return _latent_attention(module)
    linears, head_dim = linears_of(module), first_stated(module, "head_dim", "head_size")
    outputs, inputs = linears.keys() & OUTPUT_NAMES, linears.keys() - OUTPUT_NAMES
    is_fused = len(inputs) == 1 and inputs <= FUSED_QKV_NAMES
    if not (head_dim and len(outputs) == 1):
        return None
    if not (is_fused or inputs == {"q_proj", "k_proj", "v_proj"}):
        return None
    query_width = linears[min(outputs)][0]
    is_gated = not is_fused and linears["q_proj"][1] == 2 * query_width
    projected = sum(linears[name][1] for name in inputs)
    kv_width = (projected - query_width * (2 if is_gated else 1)) // 2
    query_norm = getattr(first_stated(module, "q_norm", "q_layernorm"), "weight", None)
    qk_norm = "none"
    if query_norm is not None:
        qk_norm = "per_head" if query_norm.numel() == head_dim else "full_width"
    return {
        "heads": query_width // head_dim,
        "kv_heads": kv_width // head_dim,
        "head_dim": head_dim,
        "qk_norm": qk_norm,
        "qkv_bias": _has_bias(module, min(inputs)),
        "out_bias": _has_bias(module, min(outputs)),
        "attention_sinks": getattr(module, "sinks", None) is not None,
        "attention_gate": is_gated,
    }


def _latent_attention(module: Any) -> Keys | None:
    names = ("num_heads", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    if not all(hasattr(module, name) for name in names):
        return None
    keys = {
        "heads": module.num_heads,
        "kv_heads": module.num_heads,
        "head_dim": module.qk_nope_head_dim,
        "rope_head_dim": module.qk_rope_head_dim,
        "kv_lora_rank": module.kv_lora_rank,
        "q_lora_rank": getattr(module, "q_lora_rank", None),
    }
    if module.v_head_dim != module.qk_nope_head_dim:
        keys["v_head_dim"] = module.v_head_dim
    indexer = getattr(module, "indexer", None)
    if indexer is not None and hasattr(indexer, "index_topk"):
        keys["index_heads"] = first_stated(indexer, "n_heads", "num_heads")
        keys["index_head_dim"] = first_stated(indexer, "head_dim")
        keys["index_topk"] = indexer.index_topk
    return keys


def _mlp(module: Any, config: Any, hidden: int) -> Keys | None:
    linears = linears_of(module)
    is_an_mlp = len(linears) in (2, 3) and all(weight.ndim <= 2 for weight in module.parameters())
    if not is_an_mlp or "attention" in type(module).__name__.lower():
        return None
    for name, (width, outputs) in reversed(linears.items()):
        others = [sides for other, sides in linears.items() if other != name]
        widened = sum(outputs for _, outputs in others)
        reads_hidden = all(inputs == hidden for inputs, _ in others)
        if outputs == hidden and reads_hidden and widened in (width, 2 * width):
            return {
                "ffn_hidden": width,
                "gated_mlp": widened > width,
                "activation": activation_of(config) or "silu",
                "mlp_bias": _has_bias(module, name),
            }
    return None


def _experts(module: Any, config: Any, hidden: int) -> Keys | None:
    weights = dict(module.named_parameters())
    stacked = {path.rpartition(".")[2]: w for path, w in weights.items() if w.ndim == 3}
    per_token = first_stated(config, *EXPERTS_PER_TOKEN_KEYS)
    if "down_proj" not in stacked or not isinstance(per_token, int):
        return None
    linears = linears_of(module)
    latents = [min(sides) for path, sides in linears.items() if "latent" in path]
    token_width = latents[0] if latents else hidden
    count, *sides = stacked["down_proj"].shape
    shared = [inputs for path, (inputs, _) in linears.items() if path.endswith("down_proj")]
    keys = {
        "experts": count,
        "experts_per_token": per_token,
        "expert_ffn_hidden": sides[0] * sides[1] // token_width,
        "shared_expert_ffn_hidden": sum(shared),
        "shared_expert_gate": "shared_expert_gate" in linears,
        "gated_mlp": "gate_up_proj" in stacked or "gate_proj" in stacked,
        "activation": activation_of(config) or "silu",
        "mlp_bias": any(path.endswith("down_proj_bias") for path in weights),
    }
    return keys | {"moe_latent": token_width} if latents else keys


def _mamba2(module: Any, config: Any, hidden: int) -> Keys | None:
    names = {
        "mamba_heads": "num_heads",
        "mamba_head_dim": "head_dim",
        "mamba_state": "ssm_state_size",
        "mamba_groups": "n_groups",
        "conv_kernel": "conv_kernel_size",
    }
    return _from_attributes(module, names)


def _deltanet(module: Any, config: Any, hidden: int) -> Keys | None:
    names = {
        "delta_key_heads": "num_k_heads",
        "delta_value_heads": "num_v_heads",
        "delta_key_dim": "head_k_dim",
        "delta_value_dim": "head_v_dim",
        "conv_kernel": "conv_kernel_size",
    }
    return _from_attributes(module, names)


def _short_convolution(module: Any, config: Any, hidden: int) -> Keys | None:
    convolution = getattr(module, "conv", None)
    if not isinstance(convolution, nn.Conv1d) or "in_proj" not in linears_of(module):
        return None
    return {"conv_kernel": convolution.kernel_size[0]}


def _from_attributes(module: Any, attribute_by_key: dict[str, str]) -> Keys | None:
    keys = {key: getattr(module, name, None) for key, name in attribute_by_key.items()}
    return keys if all(isinstance(size, int) for size in keys.values()) else None


def _has_bias(module: nn.Module, path: str) -> bool:
    return module.get_submodule(path).bias is not None


# The letters are those of `model.layer_pattern`.
RECOGNISERS: dict[str, Callable[[Any, Any, int], Keys | None]] = {
    "*": _attention,
    "-": _mlp,
    "E": _experts,
    "M": _mamba2,
    "D": _deltanet,
    "C": _short_convolution,
}
