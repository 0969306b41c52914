# ZAYA1-base (Zyphra/ZAYA1-base). Approximate.
name: zaya1-base
layers: 40
hidden: 2048
heads: 8
kv_heads: 2
head_dim: 128
vocab: 262272
tied_embeddings: true
experts: 16
experts_per_token: 1
expert_ffn_hidden: 2048
normalized_routing: false
approximate: grouped-query attention stands in for its compressed convolutional attention, and a
  linear router for its MLP one
