# One rank on fake tensors, on any CPU. Memory is traced, and time is predicted.
# With a Megatron-LM or torchtitan command after --, the rank is of your own script.
defaults:
  - full@_here_
  - _self_

kind: trace
