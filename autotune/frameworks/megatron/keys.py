"""These are Megatron's names for recipe fields. Exports write them, and baselines read them."""

from typing import Any

TARGET_NAME = "megatron"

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

Flags = dict[str, object]
"""Values by the names of their flags. True is a bare switch, and None or False is no flag."""

Arguments = dict[str, Any]
"""Values by the names under which Megatron parses and prints them, such as micro_batch_size."""

RENAMED_FLAGS = {"fp8": "fp8-format", "fp4": "fp4-format"}
"""The flag of each argument that is not named after its flag."""

OFF_SWITCHES = {
    "apply_rope_fusion": "no-rope-fusion",
    "bias_dropout_fusion": "no-bias-dropout-fusion",
    "bias_swiglu_fusion": "no-bias-swiglu-fusion",
    "create_attention_mask_in_dataloader": "no-create-attention-mask-in-dataloader",
    "fp8_wgrad": "no-fp8-wgrad",
    "gradient_accumulation_fusion": "no-gradient-accumulation-fusion",
    "masked_softmax_fusion": "no-masked-softmax-fusion",
    "moe_grouped_gemm": "no-moe-grouped-gemm",
    "overlap_p2p_comm": "no-overlap-p2p-communication",
    "pin_cpu_grads": "no-pin-cpu-grads",
    "pin_cpu_params": "no-pin-cpu-params",
    "torch_fsdp2_reshard_after_forward": "torch-fsdp2-no-reshard-after-forward",
}
"""The flag that turns off each argument that is on by default."""

LAYOUT = "pipeline-model-parallel-layout"
VIRTUAL_STAGES = "num-virtual-stages-per-pipeline-rank"
EXPERT_TP = "expert-tensor-parallel-size"
MUON_LAYOUT = "layer-wise-param-layout"
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


def flag_of(argument: str) -> str:
    """Return the flag that sets an argument, or that turns it off if it is on by default."""
    return OFF_SWITCHES.get(argument) or RENAMED_FLAGS.get(argument) or argument.replace("_", "-")
