# GPT-3 13B (arXiv 2005.14165, table 2.1), with GPT-2's layer and vocabulary.
name: gpt3-13b
layers: 40
hidden: 5120
heads: 40
ffn_hidden: 20480
vocab: 50257
gated_mlp: false
activation: gelu_tanh
norm: layernorm
qkv_bias: true
out_bias: true
mlp_bias: true
tied_embeddings: true
learned_positions: 2048
