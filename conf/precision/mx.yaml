# @package recipe
# The ordinary format, MXFP8 and MXFP4.
precision: [auto, mxfp8, mxfp4]
