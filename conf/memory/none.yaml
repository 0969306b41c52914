# @package recipe
# No activation checkpointing (recompute).
recompute: none
