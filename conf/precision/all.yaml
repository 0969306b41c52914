# @package recipe
# Every format that the device runs natively.
precision: [auto, bf16, fp32]
