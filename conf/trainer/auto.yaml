# What is at hand: slices on a part of the cluster; on all of it, full trials, after screening if they are costly.
defaults:
  - full@_here_
  - _self_

kind: auto
