# @package recipe
# The usual recompute modes. As memory runs short, also a fused loss, the update during backward, and offload.
recompute: auto
offload: auto
