# Qwen3-0.6B (Qwen/Qwen3-0.6B).
name: qwen3-0.6b
layers: 28
hidden: 1024
heads: 16
kv_heads: 8
head_dim: 128
ffn_hidden: 3072
vocab: 151936
tied_embeddings: true
qk_norm: per_head
norm_eps: 1.0e-6
rope_theta: 1000000
