# OPT-175B (arXiv 2205.01068, table 1). The vocabulary, the ReLU and the two further rows of
# positions are those of transformers' OPT.
name: opt-175b
layers: 96
hidden: 12288
heads: 96
ffn_hidden: 49152
vocab: 50272
gated_mlp: false
activation: relu
norm: layernorm
qkv_bias: true
out_bias: true
mlp_bias: true
tied_embeddings: true
learned_positions: 2050
