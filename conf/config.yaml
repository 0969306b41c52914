# Every key is described in docs/settings.md.
defaults:
  - _self_
  - model: tiny
  - cluster: local
  - framework: native
  - precision: auto
  - parallelism: default
  - memory: default
  - search: default
  - trainer: full
  - experiment: null

job:
  seq_len: auto
  global_batch: auto
  grad_clip: 1.0
  learning_rate: 3.0e-4
  adam_eps: 1.0e-8
  seed: 0
  data: null

# The plainest recipe. The precision, parallelism and memory groups widen its fields into axes.
recipe:
  micro_batch: 1
  tp: 1
  sequence_parallel: false
  zero: 0
  recompute: none
  precision: auto

ray:
  address: null
  start_timeout_s: 300

out: null
