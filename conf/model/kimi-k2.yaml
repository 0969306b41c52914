# Kimi K2 (moonshotai/Kimi-K2-Instruct).
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
name: kimi-k2
layers: 61
hidden: 7168
heads: 64
head_dim: 128
ffn_hidden: 18432
vocab: 163840
norm_eps: 1.0e-6
rope_theta: 50000
experts: 384
experts_per_token: 8
expert_ffn_hidden: 2048
shared_expert_ffn_hidden: 2048
dense_layers: 1
q_lora_rank: 1536
kv_lora_rank: 512
rope_head_dim: 64
router: sigmoid
routing_scale: 2.827
