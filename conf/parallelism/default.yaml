# @package recipe
# Every layout: tensor, context, pipeline, expert and data parallelism, the micro-batch and compile.
tp: auto
cp: auto
pp: auto
micro_batch: auto
vpp: auto
ep: auto
sequence_parallel: auto
tp_overlap: auto
zero: auto
shard_group: auto
compile: auto
