# GPT-2, 124M (openai-community/gpt2).
name: gpt2
layers: 12
hidden: 768
heads: 12
ffn_hidden: 3072
vocab: 50257
gated_mlp: false
activation: gelu_tanh
norm: layernorm
qkv_bias: true
out_bias: true
mlp_bias: true
tied_embeddings: true
learned_positions: 1024
