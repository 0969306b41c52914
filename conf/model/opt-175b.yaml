# OPT-175B (arXiv 2205.01068, table 1). The vocabulary and the ReLU are those of transformers' OPT.
# Its table of positions has two more rows, which no token of a sequence uses.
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
learned_positions: 2048
