# Nemotron 3 Super (nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8).
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
# Multi-token prediction is off. Set model.mtp_layers=1 to add it.
name: nemotron3-super
layer_pattern: "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"
hidden: 4096
heads: 32
kv_heads: 2
head_dim: 128
vocab: 131072
gated_mlp: false
activation: relu2
rope_share: 0
mamba_heads: 128
mamba_head_dim: 64
mamba_state: 128
mamba_groups: 8
experts: 512
experts_per_token: 22
expert_ffn_hidden: 2688
shared_expert_ffn_hidden: 5376
moe_latent: 1024
router: sigmoid
routing_scale: 5.0
