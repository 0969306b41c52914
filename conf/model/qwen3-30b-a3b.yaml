# Qwen3-30B-A3B (Qwen/Qwen3-30B-A3B).
name: qwen3-30b-a3b
layers: 48
hidden: 2048
heads: 32
kv_heads: 4
head_dim: 128
vocab: 151936
qk_norm: per_head
norm_eps: 1.0e-6
rope_theta: 1000000
experts: 128
experts_per_token: 8
expert_ffn_hidden: 768
