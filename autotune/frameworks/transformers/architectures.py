"""Find the class of transformers that has the architecture which the flat `model.*` keys describe.

Each class says which keys it has a setting for, and which values it forces. It needs every other
key at its default, so a new key is never dropped silently.
"""

from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from typing import Any

from autotune.schema.errors import BadInput
from autotune.schema.model import Model
from autotune.schema.profile import NOT_SIZES
from autotune.schema.recipe import as_typed

Config = dict[str, Any]
"""Some keys of a config.json."""

ACTIVATIONS = {"gelu_tanh": "gelu_pytorch_tanh", "clamped_swiglu": "silu"}
LAYER_TYPES = {"*": "full_attention", "D": "linear_attention", "C": "conv"}
NEMOTRON_BLOCKS = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}

# These map our keys to those of a config.json, where the values are the same.
SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
    "ffn_hidden": "intermediate_size",
    "vocab": "vocab_size",
    "tied_embeddings": "tie_word_embeddings",
}
LLAMA = SIZES | {
    "activation": "hidden_act",
    "norm_eps": "rms_norm_eps",
    "rope_theta": "rope_theta",
}
BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
WINDOW = {"sliding_window": "sliding_window"}
EXPERT_SIZES = {
    "experts": "num_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_ffn_hidden": "moe_intermediate_size",
}
EXPERTS = EXPERT_SIZES | {"normalized_routing": "norm_topk_prob"}
# These classes have no dense layer, so `intermediate_size` is an expert's width.
ONLY_EXPERTS = {
    "experts": "num_local_experts",
    "experts_per_token": "num_experts_per_tok",
    "expert_ffn_hidden": "intermediate_size",
    "ffn_hidden": "",
}
GROUPED_EXPERTS = EXPERTS | {
    "experts": "n_routed_experts",
    "routing_scale": "routed_scaling_factor",
}
LATENT_ATTENTION = {
    "head_dim": "qk_nope_head_dim",
    "rope_head_dim": "qk_rope_head_dim",
    "kv_lora_rank": "kv_lora_rank",
    "q_lora_rank": "q_lora_rank",
}
DEEPSEEK = LLAMA | GROUPED_EXPERTS | {"dense_layers": "first_k_dense_replace"}
INDEXER = {
    "index_topk": "index_topk",
    "index_heads": "index_n_heads",
    "index_head_dim": "index_head_dim",
}
DELTANET = {
    "delta_key_heads": "linear_num_key_heads",
    "delta_value_heads": "linear_num_value_heads",
    "delta_key_dim": "linear_key_head_dim",
    "delta_value_dim": "linear_value_head_dim",
    "conv_kernel": "linear_conv_kernel_dim",
}
MAMBA = {
    "mamba_heads": "mamba_num_heads",
    "mamba_head_dim": "mamba_head_dim",
    "mamba_state": "ssm_state_size",
    "mamba_groups": "n_groups",
    "conv_kernel": "conv_kernel",
}
LFM2 = SIZES | {"norm_eps": "norm_eps", "rope_theta": "rope_theta", "conv_kernel": "conv_L_cache"}
NEMOTRON = {
    "layers": "",
    "activation": "mlp_hidden_act",
    "norm_eps": "layer_norm_epsilon",
    "shared_expert_ffn_hidden": "moe_shared_expert_intermediate_size",
    "moe_latent": "moe_latent_size",
}
GROUPS = ("expert_groups", "expert_groups_per_token")
GPT2_DROPOUTS = ("attn_pdrop", "embd_pdrop", "resid_pdrop")
ALL_BIASES = {"qkv_bias": True, "out_bias": True, "mlp_bias": True}


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """This says how the flat keys become the config.json of one model type."""

    model_type: str
    keys: Mapping[str, str]
    """Our keys that it has a setting for, each with that setting. An empty one is not used."""
    forced: Mapping[str, Any] = field(default_factory=dict)
    """The values that it has no setting to change, where they are not our defaults."""
    needs: tuple[str, ...] = ()
    """The keys that must be set, since it always has that part."""
    derive: Callable[[Model], Config] = lambda _: {}
    """It returns the settings that must be worked out."""
    derived: tuple[str, ...] = ()
    """The keys that `derive` expresses."""
    unsuited: Callable[[Model], list[str]] = lambda _: []
    """It returns the keys whose values the class has a setting for, and still cannot take."""

    def misfits(self, model: Model) -> list[str]:
        """Return the keys in which the model is not of this architecture."""
        misfits = [key for key in self.needs if not getattr(model, key)]
        for setting in fields(model):
            key = setting.name
            if key in (*NOT_SIZES, *self.keys, *self.derived) or setting.default is MISSING:
                continue
            if getattr(model, key) != self.forced.get(key, setting.default):
                misfits.append(key)
        if "out_bias" in self.keys and model.out_bias != model.qkv_bias:
            misfits.append("out_bias")
        if "activation" in self.keys and model.activation == "clamped_swiglu":
            misfits.append("activation")
        return misfits + self.unsuited(model)

    def config(self, model: Model) -> Config:
        """Return the model's config.json."""
        values = vars(model) | {"activation": ACTIVATIONS.get(model.activation, model.activation)}
        config = {theirs: values[ours] for ours, theirs in self.keys.items() if theirs}
        # The classes' own special tokens may lie outside a small vocabulary.
        tokens = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
        return {"model_type": self.model_type, **tokens, **config, **self.derive(model)}


def _windows(model: Model) -> Config:
    windows = map(model.window_of, range(model.layers))
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"layer_types": kinds, "use_sliding_window": bool(model.sliding_window)}


def _required_windows(model: Model) -> Config:
    """Return the windows for a class that makes a windowed mask even if no layer uses it."""
    return _windows(model) | {"sliding_window": model.sliding_window or 1}


def _gemma3(model: Model) -> Config:
    return _required_windows(model) | {"query_pre_attn_scalar": model.head_dim}


def _qwen3_moe(model: Model) -> Config:
    return {
        "mlp_only_layers": list(range(model.dense_layers)),
        "use_sliding_window": bool(model.sliding_window),
    }


def _groups(model: Model) -> Config:
    if not model.routes_by_group:
        return {"n_group": 1, "topk_group": 1}
    return {"n_group": model.expert_groups, "topk_group": model.expert_groups_per_token}


def _shared_experts(model: Model) -> Config:
    count = model.shared_expert_ffn_hidden // model.expert_ffn_hidden
    return _groups(model) | {"n_shared_experts": count}


def _deepseek(model: Model) -> Config:
    return _shared_experts(model) | {"v_head_dim": model.v_head_dim or model.head_dim}


def _partial_rope(model: Model) -> Config:
    return {"partial_rotary_factor": model.rope_share}


def _mixer_types(model: Model) -> Config:
    return {"layer_types": [LAYER_TYPES[letter] for letter in model.pattern[::2]]}


def _qwen_hybrid(model: Model) -> Config:
    return _mixer_types(model) | _partial_rope(model)


def _lfm2(model: Model) -> Config:
    sizes = {"block_auto_adjust_ff_dim": False, "num_dense_layers": model.pattern.count("-")}
    return _mixer_types(model) | sizes


def _nemotron(model: Model) -> Config:
    return _groups(model) | {"layers_block_type": [NEMOTRON_BLOCKS[c] for c in model.pattern]}


def _has_whole_heads(model: Model) -> list[str]:
    return [] if model.heads * model.head_dim == model.hidden else ["head_dim"]


def _has_no_gqa(model: Model) -> list[str]:
    return [] if model.kv_heads == model.heads else ["kv_heads"]


def _has_whole_shared_experts(model: Model) -> list[str]:
    is_whole = not model.shared_expert_ffn_hidden % max(1, model.expert_ffn_hidden)
    return [] if is_whole else ["shared_expert_ffn_hidden"]


def _alternates(mixers: str, others: str) -> Callable[[Model], list[str]]:
    """Return the check that each layer is one of the mixers and then one of the other blocks."""

    def unsuited(model: Model) -> list[str]:
        pattern = model.pattern
        suits = set(pattern[::2]) <= set(mixers) and set(pattern[1::2]) <= set(others)
        has_dense_layers_first = "E-" not in pattern[1::2]
        is_paired = len(pattern) == 2 * model.layers
        return [] if suits and is_paired and has_dense_layers_first else ["layer_pattern"]

    return unsuited


def _has_single_blocks(model: Model) -> list[str]:
    suits = len(model.pattern) == model.layers and set(model.pattern) <= set(NEMOTRON_BLOCKS)
    return [] if suits else ["layer_pattern"]


def _latent(model_type: str, keys: dict[str, str], *needs: str) -> Architecture:
    return Architecture(
        model_type=model_type,
        keys=DEEPSEEK | LATENT_ATTENTION | keys,
        forced={"router": "sigmoid"},
        needs=("experts", "kv_lora_rank", *needs),
        derive=_deepseek,
        derived=(*GROUPS, "shared_expert_ffn_hidden", "v_head_dim"),
        unsuited=lambda model: _has_no_gqa(model) + _has_whole_shared_experts(model),
    )


def _qwen_with_experts(model_type: str, experts: dict[str, str]) -> Architecture:
    shared = {"shared_expert_ffn_hidden": "shared_expert_intermediate_size"}
    return Architecture(
        model_type=model_type,
        keys=LLAMA | BIAS | DELTANET | experts | shared,
        forced={"qk_norm": "per_head", "attention_gate": True, "shared_expert_gate": True},
        derive=_qwen_hybrid,
        derived=("layer_pattern", "rope_share"),
        unsuited=_alternates("D*", "E"),
    )


# The first that fits is taken.
ARCHITECTURES = (
    Architecture(model_type="llama", keys=LLAMA | BIAS | {"mlp_bias": "mlp_bias"}),
    Architecture(model_type="mistral", keys=LLAMA | WINDOW),
    Architecture(
        model_type="qwen2",
        keys=LLAMA | WINDOW,
        forced={"qkv_bias": True},
        derive=_windows,
        derived=("full_attention_layers",),
    ),
    Architecture(
        model_type="qwen3",
        keys=LLAMA | BIAS | WINDOW,
        forced={"qk_norm": "per_head"},
        derive=_windows,
        derived=("full_attention_layers",),
    ),
    Architecture(
        model_type="olmo2",
        keys=LLAMA | BIAS,
        forced={"qk_norm": "full_width", "pre_norms": False, "post_norms": True},
    ),
    Architecture(
        model_type="gemma3_text",
        keys=LLAMA | BIAS | {"activation": "hidden_activation"},
        forced={"qk_norm": "per_head", "post_norms": True},
        derive=_gemma3,
        derived=("sliding_window", "full_attention_layers"),
    ),
    Architecture(
        model_type="gpt2",
        keys={
            "layers": "n_layer",
            "hidden": "n_embd",
            "heads": "n_head",
            "ffn_hidden": "n_inner",
            "vocab": "vocab_size",
            "activation": "activation_function",
            "norm_eps": "layer_norm_epsilon",
            "tied_embeddings": "tie_word_embeddings",
            "learned_positions": "n_positions",
        },
        forced={"gated_mlp": False, "norm": "layernorm", **ALL_BIASES},
        needs=("learned_positions",),
        derive=lambda model: dict.fromkeys(GPT2_DROPOUTS, model.dropout),
        derived=("dropout",),
        unsuited=lambda model: _has_whole_heads(model) + _has_no_gqa(model),
    ),
    Architecture(model_type="mixtral", keys=LLAMA | WINDOW | ONLY_EXPERTS, needs=("experts",)),
    Architecture(
        model_type="qwen3_moe",
        keys=LLAMA | BIAS | WINDOW | EXPERTS,
        forced={"qk_norm": "per_head"},
        needs=("experts",),
        derive=_qwen3_moe,
        derived=("dense_layers",),
    ),
    Architecture(
        model_type="olmoe",
        keys=LLAMA | BIAS | EXPERTS | ONLY_EXPERTS | {"experts": "num_experts"},
        forced={"qk_norm": "full_width"},
        needs=("experts",),
        unsuited=_has_whole_heads,
    ),
    Architecture(
        model_type="gpt_oss",
        keys=SIZES | BIAS | ONLY_EXPERTS | {"norm_eps": "rms_norm_eps", "rope_theta": "rope_theta"},
        forced={"activation": "clamped_swiglu", "mlp_bias": True, "attention_sinks": True},
        needs=("experts",),
        derive=_required_windows,
        derived=("sliding_window", "full_attention_layers"),
    ),
    Architecture(
        model_type="glm4_moe",
        keys=DEEPSEEK | {"qkv_bias": "attention_bias"},
        forced={"router": "sigmoid"},
        needs=("experts",),
        derive=lambda model: (
            _shared_experts(model) | _partial_rope(model) | {"use_qk_norm": model.qk_norm != "none"}
        ),
        derived=(*GROUPS, "shared_expert_ffn_hidden", "rope_share", "qk_norm"),
        unsuited=lambda model: (
            ["qk_norm"] if model.qk_norm == "full_width" else _has_whole_shared_experts(model)
        ),
    ),
    Architecture(
        model_type="minimax_m2",
        keys=LLAMA | ONLY_EXPERTS,
        forced={"qk_norm": "full_width", "router": "sigmoid"},
        needs=("experts",),
        derive=_partial_rope,
        derived=("rope_share",),
    ),
    _latent("deepseek_v3", {}),
    _latent("glm_moe_dsa", INDEXER, "index_topk", "q_lora_rank", "v_head_dim"),
    _latent("deepseek_v32", INDEXER, "index_topk", "q_lora_rank"),
    Architecture(
        model_type="qwen3_5_text",
        keys=LLAMA | BIAS | DELTANET,
        forced={"qk_norm": "per_head", "attention_gate": True},
        derive=_qwen_hybrid,
        derived=("layer_pattern", "rope_share"),
        unsuited=_alternates("D*", "-"),
    ),
    _qwen_with_experts("qwen3_5_moe_text", EXPERT_SIZES),
    _qwen_with_experts("qwen3_next", EXPERTS),
    Architecture(
        model_type="lfm2",
        keys=LFM2,
        forced={"qk_norm": "per_head"},
        derive=_lfm2,
        derived=("layer_pattern",),
        unsuited=_alternates("C*", "-"),
    ),
    Architecture(
        model_type="lfm2_moe",
        keys=LFM2 | EXPERTS | {"routing_scale": "routed_scaling_factor"},
        forced={"qk_norm": "per_head", "router": "sigmoid"},
        needs=("experts",),
        derive=_lfm2,
        derived=("layer_pattern", "dense_layers"),
        unsuited=_alternates("C*", "-E"),
    ),
    Architecture(
        model_type="nemotron_h",
        keys=SIZES | MAMBA | GROUPED_EXPERTS | NEMOTRON,
        forced={"gated_mlp": False, "rope_share": 0},
        derive=_nemotron,
        derived=("layer_pattern", "router", *GROUPS),
        unsuited=lambda model: (
            ["router"] if model.experts and model.router != "sigmoid" else _has_single_blocks(model)
        ),
    ),
)


def config_of(model: Model) -> Config:
    """Return the config.json that builds the model. Raise BadInput if transformers has none."""
    if model.profiled:
        return model.profiled.config
    if model.architecture:
        raise BadInput(
            f"Trials build model.architecture={model.architecture} from its config.json, and "
            f"{model.name} no longer has that file's sizes. Name a config.json with the sizes "
            "that you want."
        )
    if model.stack.tower_layers:
        raise BadInput(
            f"Transformers builds {model.name} and its tower from their config.json, which cannot "
            "take the model.* settings that you changed. Edit that file instead."
        )
    nearest = min(ARCHITECTURES, key=lambda architecture: len(architecture.misfits(model)))
    misfits = dict.fromkeys(nearest.misfits(model))
    if not misfits:
        return nearest.config(model)
    settings = ", ".join(f"model.{key}={as_typed(getattr(model, key))}" for key in misfits)
    raise BadInput(
        f"No class of transformers has the architecture of {model.name}: the nearest, "
        f"{nearest.model_type}, cannot have {settings}. Change that, name the model's "
        "config.json, or choose another framework."
    )
