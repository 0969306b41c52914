"""These are Megatron's names for recipe fields. Exports write them, and baselines read them."""

FLAGS = {
    "micro_batch": "micro-batch-size",
    "tp": "tensor-model-parallel-size",
    "sequence_parallel": "sequence-parallel",
    "tp_overlap": "tp-comm-overlap",
    "cp": "context-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "ep": "expert-model-parallel-size",
    "fused_loss": "cross-entropy-loss-fusion",
}
"""The flag of each field whose value Megatron takes as it is."""

SHARDING_STRATEGIES = {0: "no_shard", 1: "optim", 2: "optim_grads", 3: "optim_grads_params"}
"""The value of --data-parallel-sharding-strategy for each ZeRO stage."""
