# @package recipe
# The device's default format, and FP8 with each scaling.
precision: [auto, fp8]
scaling: auto
