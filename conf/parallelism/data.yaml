# @package recipe
# Data parallelism alone: every micro-batch and ZeRO stage.
micro_batch: auto
zero: auto
shard_group: auto
