# @package recipe
# Every recompute mode, and offload if nothing else fits.
recompute: auto
offload: auto
