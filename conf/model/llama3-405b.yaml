# Llama 3.1 405B (meta-llama/Llama-3.1-405B).
name: llama3-405b
layers: 126
hidden: 16384
heads: 128
kv_heads: 8
ffn_hidden: 53248
vocab: 128256
rope_theta: 500000
