# @package recipe
# The usual recompute modes. If nothing else fits, also offload, a fused loss and the update during backward.
recompute: auto
offload: auto
