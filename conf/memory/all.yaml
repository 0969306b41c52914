# @package recipe
# Also recompute of a share of the layers, a fused loss, and the update during backward.
recompute: auto
recompute_share: auto
offload: auto
fused_loss: auto
optimizer_in_backward: auto
