# @package recipe
# The device's default format, MXFP8 and MXFP4.
precision: [auto, mxfp8, mxfp4]
