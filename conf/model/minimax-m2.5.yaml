# MiniMax-M2.5 (MiniMaxAI/MiniMax-M2.5).
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
# Multi-token prediction is off. Set model.mtp_layers=3 to add it.
name: minimax-m2.5
layers: 62
hidden: 3072
heads: 48
kv_heads: 8
head_dim: 128
vocab: 200064
norm_eps: 1.0e-6
qk_norm: full_width
rope_theta: 5000000
rope_share: 0.5
experts: 256
experts_per_token: 8
expert_ffn_hidden: 1536
router: sigmoid
