# A few layers, timed on one device and projected onto the whole cluster. Memory is traced.
defaults:
  - full@_here_
  - _self_

kind: slice
