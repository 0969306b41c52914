# SmolLM2-135M (HuggingFaceTB/SmolLM2-135M).
name: smollm2-135m
layers: 30
hidden: 576
heads: 9
kv_heads: 3
ffn_hidden: 1536
vocab: 49152
tied_embeddings: true
rope_theta: 100000
