# @package recipe
# Data parallelism alone: every micro-batch and ZeRO stage, from DDP to FSDP and HSDP.
micro_batch: auto
zero: auto
shard_group: auto
