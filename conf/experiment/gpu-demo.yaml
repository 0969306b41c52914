# @package _global_
# A short sweep of this machine's GPUs. It is the default there, with a model that suits them.
job:
  seq_len: 2048

search:
  trials: 6
  finalists: 2

trainer:
  steps: 7

gate:
  run_time_s: 15
