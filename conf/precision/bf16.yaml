# @package recipe
# The device's default format, and BF16.
precision: [auto, bf16]
