# GPT-3 2.7B (arXiv 2005.14165, table 2.1), with GPT-2's layer and vocabulary.
name: gpt3-2.7b
layers: 32
hidden: 2560
heads: 32
ffn_hidden: 10240
vocab: 50257
gated_mlp: false
activation: gelu_tanh
norm: layernorm
qkv_bias: true
out_bias: true
mlp_bias: true
tied_embeddings: true
learned_positions: 2048
