# Qwen3.5-35B-A3B (Qwen/Qwen3.5-35B-A3B), without its vision tower.
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
# Multi-token prediction is off. Set model.mtp_layers=1 to add it.
name: qwen3.5-35b-a3b
layers: 40
layer_pattern: "DEDEDE*EDEDEDE*EDEDEDE*EDEDEDE*EDEDEDE*EDEDEDE*EDEDEDE*EDEDEDE*EDEDEDE*EDEDEDE*E"
hidden: 2048
heads: 16
kv_heads: 2
head_dim: 256
vocab: 248320
norm_eps: 1.0e-6
qk_norm: per_head
rope_theta: 10000000
rope_share: 0.25
attention_gate: true
delta_key_heads: 16
delta_value_heads: 32
delta_key_dim: 128
delta_value_dim: 128
experts: 256
experts_per_token: 8
expert_ffn_hidden: 512
shared_expert_ffn_hidden: 512
shared_expert_gate: true
