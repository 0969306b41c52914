# @package recipe
# Activation checkpointing, minor choices such as a fused loss for the best recipes, then offload.
recompute: auto
offload: auto
