# gpt-oss-20b (openai/gpt-oss-20b).
name: gpt-oss-20b
layers: 24
hidden: 2880
heads: 64
kv_heads: 8
head_dim: 64
vocab: 201088
qkv_bias: true
out_bias: true
mlp_bias: true
rope_theta: 150000
attention_sinks: true
sliding_window: 128
full_attention_layers: 12
experts: 32
experts_per_token: 4
expert_ffn_hidden: 2880
