# @package recipe
# The framework's usual layout; only the micro-batch varies.
micro_batch: auto
