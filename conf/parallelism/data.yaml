# @package recipe
# Every micro-batch and ZeRO stage, without tensor parallelism.
micro_batch: auto
zero: [0, 1, 2, 3]
