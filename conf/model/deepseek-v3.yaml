# DeepSeek-V3 (deepseek-ai/DeepSeek-V3), without its multi-token prediction layer.
name: deepseek-v3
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
