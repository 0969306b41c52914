# @package recipe
# The framework's default layout; only the micro-batch varies.
micro_batch: auto
