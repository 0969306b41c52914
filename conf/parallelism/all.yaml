# @package recipe
# The default's axes, and also every pipeline schedule and a second copy of the weights for backward.
defaults:
  - default@_here_
  - _self_

pp_schedule: auto
secondary_shard_group: auto
