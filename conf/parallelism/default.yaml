# @package recipe
# Every micro-batch, ZeRO stage and tensor-parallel layout.
micro_batch: auto
tp: auto
sequence_parallel: [false, true]
zero: [0, 1, 2, 3]
