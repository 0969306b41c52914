# @package recipe
# The same, but every recipe tries partial checkpointing, a fused loss and the step in backward.
recompute: auto
recompute_share: auto
offload: auto
fused_loss: auto
optimizer_in_backward: auto
