# DeepSeek-V3.2 (deepseek-ai/DeepSeek-V3.2).
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
# Multi-token prediction is off. Set model.mtp_layers=1 to add it.
name: deepseek-v3.2
layers: 61
hidden: 7168
heads: 128
head_dim: 128
ffn_hidden: 18432
vocab: 129280
norm_eps: 1.0e-6
experts: 256
experts_per_token: 8
expert_ffn_hidden: 2048
shared_expert_ffn_hidden: 2048
dense_layers: 3
q_lora_rank: 1536
kv_lora_rank: 512
rope_head_dim: 64
index_heads: 64
index_head_dim: 128
index_topk: 2048
router: sigmoid
routing_scale: 2.5
expert_groups: 8
expert_groups_per_token: 4
