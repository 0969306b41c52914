# @package recipe
# Replicated weights; only the micro-batch varies.
micro_batch: auto
