# Qwen3-235B-A22B (Qwen/Qwen3-235B-A22B).
name: qwen3-235b-a22b
layers: 94
hidden: 4096
heads: 64
kv_heads: 4
head_dim: 128
vocab: 151936
qk_norm: per_head
norm_eps: 1.0e-6
rope_theta: 1000000
experts: 128
experts_per_token: 8
expert_ffn_hidden: 1536
