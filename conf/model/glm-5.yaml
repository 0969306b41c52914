# GLM-5 (zai-org/GLM-5).
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
# Multi-token prediction is off. Set model.mtp_layers=1 to add it.
name: glm-5
layers: 78
hidden: 6144
heads: 64
head_dim: 192
v_head_dim: 256
ffn_hidden: 12288
vocab: 154880
rope_theta: 1000000
experts: 256
experts_per_token: 8
expert_ffn_hidden: 2048
shared_expert_ffn_hidden: 2048
dense_layers: 3
q_lora_rank: 2048
kv_lora_rank: 512
rope_head_dim: 64
index_heads: 32
index_head_dim: 128
index_topk: 2048
router: sigmoid
routing_scale: 2.5
