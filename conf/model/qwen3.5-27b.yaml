# Qwen3.5-27B (Qwen/Qwen3.5-27B), without its vision tower.
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
# Multi-token prediction is off. Set model.mtp_layers=1 to add it.
name: qwen3.5-27b
layers: 64
layer_pattern: "D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-D-D-D-*-"
hidden: 5120
heads: 24
kv_heads: 4
head_dim: 256
ffn_hidden: 17408
vocab: 248320
norm_eps: 1.0e-6
qk_norm: per_head
rope_theta: 10000000
rope_share: 0.25
attention_gate: true
delta_key_heads: 16
delta_value_heads: 48
delta_key_dim: 128
delta_value_dim: 128
