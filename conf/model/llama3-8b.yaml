# Llama 3.1 8B (meta-llama/Llama-3.1-8B).
name: llama3-8b
layers: 32
hidden: 4096
heads: 32
kv_heads: 8
ffn_hidden: 14336
vocab: 128256
rope_theta: 500000
