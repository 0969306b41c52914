"""Small configs of every supported architecture, with each option that changes the weights."""

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 80,
    "vocab_size": 301,
}
GPT2 = {
    "model_type": "gpt2",
    "n_layer": 2,
    "n_embd": 48,
    "n_head": 6,
    "vocab_size": 301,
    "n_positions": 40,
}
CONFIGS = {
    "llama": {"model_type": "llama", **SHAPE, "rope_theta": 500.0},
    "llama-biased-tied": {
        "model_type": "llama",
        **SHAPE,
        "attention_bias": True,
        "mlp_bias": True,
        "tie_word_embeddings": True,
        "head_dim": 16,
        "num_key_value_heads": None,
        "hidden_act": "gelu",
    },
    "mistral": {
        "model_type": "mistral",
        **SHAPE,
        "rope_parameters": {"rope_type": "default", "rope_theta": 50.0},
    },
    "qwen2": {"model_type": "qwen2", **SHAPE, "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", **SHAPE},
    "qwen3-biased": {"model_type": "qwen3", **SHAPE, "head_dim": 12, "attention_bias": True},
    "gpt2": GPT2,
    "gpt2-untied": {
        **GPT2,
        "n_inner": 100,
        "tie_word_embeddings": False,
        "activation_function": "relu",
    },
}

DEEP = {**SHAPE, "num_hidden_layers": 7, "pad_token_id": 0}
DEEPSEEK = {
    "model_type": "deepseek_v3",
    **DEEP,
    "num_key_value_heads": 6,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "n_shared_experts": 2,
    "kv_lora_rank": 20,
    "q_lora_rank": 28,
    "qk_nope_head_dim": 10,
    "v_head_dim": 10,
    "qk_rope_head_dim": 4,
    "first_k_dense_replace": 2,
}
DEEP_CONFIGS = {
    "mixtral": {"model_type": "mixtral", **DEEP, "num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **DEEP,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "mlp_only_layers": [0],
    },
    "qwen2-windowed": {
        "model_type": "qwen2",
        **DEEP,
        "use_sliding_window": True,
        "max_window_layers": 3,
    },
    "olmo2": {"model_type": "olmo2", **DEEP},
    "olmoe": {"model_type": "olmoe", **DEEP, "num_experts": 8, "num_experts_per_tok": 2},
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3-full-rank-queries": DEEPSEEK | {"q_lora_rank": None},
    "gpt_oss": {"model_type": "gpt_oss", **DEEP, "num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 7,
        "hidden_size": 48,
        "intermediate_size": 80,
    },
    "phi3": {"model_type": "phi3", **DEEP},
}

# Windows are shorter than the test's sequences, and do not divide them.
UNSCALED_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 150.0}}
OF_OTHER_LAYERS = {
    **{name: DEEP_CONFIGS[name] for name in ("mixtral", "qwen3_moe", "olmo2", "olmoe")},
    "qwen3_moe-normalized": DEEP_CONFIGS["qwen3_moe"] | {"norm_topk_prob": True},
    "mistral-windowed": {"model_type": "mistral", **SHAPE, "sliding_window": 7},
    "deepseek_v3": DEEPSEEK | {"n_group": 4, "topk_group": 2},
    "deepseek_v3-one-group": DEEPSEEK
    | {"n_group": 1, "topk_group": 1, "q_lora_rank": None, "norm_topk_prob": False},
    "gpt_oss": DEEP_CONFIGS["gpt_oss"] | UNSCALED_ROPE | {"sliding_window": 5, "head_dim": 8},
}
