# Llama 3.1 70B (meta-llama/Llama-3.1-70B).
name: llama3-70b
layers: 80
hidden: 8192
heads: 64
kv_heads: 8
ffn_hidden: 28672
vocab: 128256
rope_theta: 500000
