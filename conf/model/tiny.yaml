# A Llama-style model of 4 million parameters, for one CPU machine.
name: tiny
layers: 4
hidden: 256
heads: 8
kv_heads: 4
ffn_hidden: 704
vocab: 2048
