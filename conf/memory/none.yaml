# @package recipe
# No recompute.
recompute: none
