# Full trials on the whole cluster, screened by proxies if they are costly; slices on a part of it.
defaults:
  - full@_here_
  - _self_

kind: auto
