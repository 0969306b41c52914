# Qwen3-8B (Qwen/Qwen3-8B).
name: qwen3-8b
layers: 36
hidden: 4096
heads: 32
kv_heads: 8
ffn_hidden: 12288
vocab: 151936
qk_norm: per_head
norm_eps: 1.0e-6
rope_theta: 1000000
