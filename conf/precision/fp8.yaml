# @package recipe
# The ordinary format, and FP8 with each scaling.
precision: [auto, fp8]
scaling: auto
