# Llama 2 7B (meta-llama/Llama-2-7b-hf).
name: llama2-7b
layers: 32
hidden: 4096
heads: 32
ffn_hidden: 11008
vocab: 32000
