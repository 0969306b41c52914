# OLMoE-1B-7B (allenai/OLMoE-1B-7B-0924).
name: olmoe-1b-7b
layers: 16
hidden: 2048
heads: 16
vocab: 50304
qk_norm: full_width
experts: 64
experts_per_token: 8
expert_ffn_hidden: 1024
normalized_routing: false
