"""Small configs of every supported architecture, with each option that changes the weights."""

SHAPE = {
    "num_hidden_layers": 2,
    "hidden_size": 48,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 80,
    "vocab_size": 301,
}
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 48, "n_head": 6, "vocab_size": 301, "n_positions": 40}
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
    "mistral": {"model_type": "mistral", **SHAPE, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
    "qwen2": {"model_type": "qwen2", **SHAPE, "tie_word_embeddings": True},
    "qwen3": {"model_type": "qwen3", **SHAPE},
    "qwen3-biased": {"model_type": "qwen3", **SHAPE, "head_dim": 12, "attention_bias": True},
    "gpt2": GPT2,
    "gpt2-untied": {**GPT2, "n_inner": 100, "tie_word_embeddings": False, "activation_function": "relu"},
}
