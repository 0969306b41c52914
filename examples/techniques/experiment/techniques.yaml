# @package _global_
# Each example once, beside plain training, on the CPU. It fails only if one of them cannot train.
defaults:
  - override /model: tiny
  - override /cluster: cpu

model:
  layers: 2
  hidden: 128
  ffn_hidden: 256
  vocab: 1024

job:
  seq_len: 128
  global_batch: 8

cluster:
  devices: 2
  memory: 256MiB

recipe:
  precision: fp32
  micro_batch: 4

# The gate keeps its own length and limits. What it rejects is trained all the same.
gate:
  train_rejected: true

search:
  must_pass: true
  sampler: grid
  repeats: 0

# Each run gets a folder of its own, since one that resumed would train nothing.
out: sweeps/techniques-${now:%Y%m%d-%H%M%S}

cases:
  plain: ""
  sparse24: recipe.technique=sparse24
  hadamard: recipe.technique=hadamard
  ternary: recipe.technique=ternary
  low-rank: recipe.technique=low_rank
  zeroth-order: recipe.technique=zeroth_order
