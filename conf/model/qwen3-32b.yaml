# Qwen3-32B (Qwen/Qwen3-32B).
name: qwen3-32b
layers: 64
hidden: 5120
heads: 64
kv_heads: 8
head_dim: 128
ffn_hidden: 25600
vocab: 151936
qk_norm: per_head
norm_eps: 1.0e-6
rope_theta: 1000000
