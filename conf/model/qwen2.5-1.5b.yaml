# Qwen2.5-1.5B (Qwen/Qwen2.5-1.5B).
name: qwen2.5-1.5b
layers: 28
hidden: 1536
heads: 12
kv_heads: 2
ffn_hidden: 8960
vocab: 151936
qkv_bias: true
tied_embeddings: true
norm_eps: 1.0e-6
rope_theta: 1000000
