# Mixtral 8x7B (mistralai/Mixtral-8x7B-v0.1).
name: mixtral-8x7b
layers: 32
hidden: 4096
heads: 32
kv_heads: 8
vocab: 32000
rope_theta: 1000000
experts: 8
experts_per_token: 2
expert_ffn_hidden: 14336
