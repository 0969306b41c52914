# gpt-oss-120b (openai/gpt-oss-120b).
# The sizes are from its config.json, as NVIDIA's aiconfigurator-core 0.12.0 has it.
name: gpt-oss-120b
layers: 36
hidden: 2880
heads: 64
kv_heads: 8
head_dim: 64
vocab: 201088
activation: clamped_swiglu
qkv_bias: true
out_bias: true
mlp_bias: true
rope_theta: 150000
attention_sinks: true
sliding_window: 128
full_attention_layers: 18
experts: 128
experts_per_token: 4
expert_ffn_hidden: 2880
