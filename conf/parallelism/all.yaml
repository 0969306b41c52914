# @package recipe
# The default's axes, every pipeline schedule, and a second copy of the weights for backward (hpZ).
defaults:
  - default@_here_
  - _self_

pp_schedule: auto
secondary_shard_group: auto
