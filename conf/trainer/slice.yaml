# One rank's share of a few layers, timed on one device and projected onto the cluster. Memory is traced.
defaults:
  - full@_here_
  - _self_

kind: slice
