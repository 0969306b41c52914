# Instella-3B (amd/Instella-3B), from its training config.
name: instella-3b
layers: 36
hidden: 2560
heads: 32
ffn_hidden: 6912
vocab: 50304
qk_norm: full_width
