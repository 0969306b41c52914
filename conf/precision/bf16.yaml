# @package recipe
# The ordinary format, and BF16.
precision: [auto, bf16]
