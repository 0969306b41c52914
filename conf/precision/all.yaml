# @package recipe
# Every format that the device runs natively, but FP16 only where it is the default.
precision: [auto, fp32, bf16, fp8, mxfp8, mxfp4, nvfp4]
scaling: auto
