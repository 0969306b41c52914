# GLM-130B (github.com/THUDM/GLM-130B). Approximate.
name: glm-130b
layers: 70
hidden: 12288
heads: 96
ffn_hidden: 32768
vocab: 150528
activation: gelu
norm: layernorm
qkv_bias: true
out_bias: true
mlp_bias: true
tied_embeddings: true
approximate: its gating, biases and tying are unverified, and give 128.7 billion parameters against
  the nominal 130
