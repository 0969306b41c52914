# Mistral 7B (mistralai/Mistral-7B-v0.1).
name: mistral-7b
layers: 32
hidden: 4096
heads: 32
kv_heads: 8
ffn_hidden: 14336
vocab: 32000
sliding_window: 4096
