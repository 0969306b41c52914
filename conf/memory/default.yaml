# @package recipe
# Activation checkpointing. If memory is short, also fused loss, the step in backward, and offload.
recompute: auto
offload: auto
