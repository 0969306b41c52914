# @package recipe
# fp32 alone.
precision: fp32
