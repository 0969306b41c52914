# @package recipe
# Also activation checkpointing of some layers, a fused loss, and the optimizer step in backward.
recompute: auto
recompute_share: auto
offload: auto
fused_loss: auto
optimizer_in_backward: auto
