# @package recipe
# The device's default training format: BF16, else FP16, else fp32.
precision: auto
