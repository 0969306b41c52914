"""Small models of each kind of block, as transformers' configs and as flat keys."""

from typing import Any, NamedTuple


class Twin(NamedTuple):
    """One model, described twice."""

    model_type: str
    config: dict[str, Any]
    keys: dict[str, Any]


_CONFIG = {
    "hidden_size": 96,
    "vocab_size": 320,
    "intermediate_size": 160,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "tie_word_embeddings": False,
}
_KEYS = {"hidden": 96, "vocab": 320, "ffn_hidden": 160, "heads": 4, "kv_heads": 2}
_EXPERT_KEYS = {"experts": 8, "experts_per_token": 2, "expert_ffn_hidden": 40}

NEMOTRON = Twin(
    "nemotron_h",
    _CONFIG
    | {
        "hybrid_override_pattern": "M-M*EM",
        "head_dim": 24,
        "mamba_num_heads": 8,
        "mamba_head_dim": 20,
        "ssm_state_size": 48,
        "n_groups": 2,
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "moe_shared_expert_intermediate_size": 56,
        "moe_latent_size": 32,
    },
    _KEYS
    | _EXPERT_KEYS
    | {
        "layer_pattern": "M-M*EM",
        "mamba_heads": 8,
        "mamba_head_dim": 20,
        "mamba_state": 48,
        "mamba_groups": 2,
        "shared_expert_ffn_hidden": 56,
        "moe_latent": 32,
        "gated_mlp": False,
        "activation": "relu2",
        "rope_share": 0,
    },
)
QWEN = Twin(
    "qwen3_next",
    _CONFIG
    | {
        "num_hidden_layers": 4,
        "head_dim": 32,
        "attention_bias": True,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 24,
        "linear_value_head_dim": 40,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 40,
        "shared_expert_intermediate_size": 56,
    },
    _KEYS
    | _EXPERT_KEYS
    | {
        "layers": 4,
        "layer_pattern": "DEDEDE*E",
        "head_dim": 32,
        "qkv_bias": True,
        "out_bias": True,
        "qk_norm": "per_head",
        "attention_gate": True,
        "delta_key_heads": 2,
        "delta_value_heads": 4,
        "delta_key_dim": 24,
        "delta_value_dim": 40,
        "shared_expert_ffn_hidden": 56,
        "shared_expert_gate": True,
    },
)
LFM = Twin(
    "lfm2",
    _CONFIG | {"num_hidden_layers": 2, "full_attn_idxs": [1], "block_auto_adjust_ff_dim": False},
    _KEYS | {"layers": 2, "layer_pattern": "C-*-", "conv_kernel": 3, "qk_norm": "per_head"},
)
SPARSE = Twin(
    "deepseek_v32",
    _CONFIG
    | {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 2,
        "num_key_value_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 24,
        "qk_rope_head_dim": 8,
        "v_head_dim": 40,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "index_topk": 32,
    },
    _KEYS
    | {
        "layers": 2,
        "kv_heads": 4,
        "q_lora_rank": 48,
        "kv_lora_rank": 32,
        "rope_head_dim": 8,
        "v_head_dim": 40,
        "index_heads": 2,
        "index_head_dim": 16,
        "index_topk": 32,
    },
)
TWINS = {twin.model_type: twin for twin in (NEMOTRON, QWEN, LFM, SPARSE)}
