# Nemotron-H-56B (nvidia/Nemotron-H-56B-Base-8K).
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
name: nemotron-h-56b
layer_pattern: "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"
hidden: 8192
heads: 64
kv_heads: 8
head_dim: 128
ffn_hidden: 32768
vocab: 131072
gated_mlp: false
activation: relu2
rope_share: 0
mamba_heads: 256
mamba_head_dim: 64
mamba_state: 256
mamba_groups: 8
