# Nemotron 3 Nano (nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16).
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
name: nemotron3-nano
layer_pattern: "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"
hidden: 2688
heads: 32
kv_heads: 2
head_dim: 128
vocab: 131072
gated_mlp: false
activation: relu2
rope_share: 0
mamba_heads: 64
mamba_head_dim: 64
mamba_state: 128
mamba_groups: 8
experts: 128
experts_per_token: 6
expert_ffn_hidden: 1856
shared_expert_ffn_hidden: 3712
router: sigmoid
routing_scale: 2.5
