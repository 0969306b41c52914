# One rank on fake tensors, on any CPU. Memory is traced, and time is predicted.
defaults:
  - full@_here_
  - _self_

kind: trace
