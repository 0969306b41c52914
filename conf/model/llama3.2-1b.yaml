# Llama 3.2 1B (meta-llama/Llama-3.2-1B).
name: llama3.2-1b
layers: 16
hidden: 2048
heads: 32
kv_heads: 8
ffn_hidden: 8192
vocab: 128256
tied_embeddings: true
rope_theta: 500000
