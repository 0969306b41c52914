# @package recipe
# The device's ordinary training format: BF16, or fp32 where BF16 is not native.
precision: auto
