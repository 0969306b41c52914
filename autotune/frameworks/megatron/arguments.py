"""Read a recipe from Megatron's arguments, whether a log printed them or a command gave them."""

import math
from typing import Any

from autotune.frameworks.megatron.keys import FLAGS, SHARDING_STRATEGIES, Arguments

ZERO_BY_STRATEGY = {strategy: zero for zero, strategy in SHARDING_STRATEGIES.items()}
OPTIMIZER_NAMES = {"adam": "adamw", "dist_muon": "muon"}
# Each of these recipe fields has the value of one argument.
ARGUMENT_BY_FIELD = {
    **{field: flag.replace("-", "_") for field, flag in FLAGS.items()},
    "vpp": "virtual_pipeline_model_parallel_size",
}


def recipe_fields(arguments: Arguments) -> dict[str, Any]:
    """Return the recipe fields that the arguments stand for. An absent one is None."""
    vpp = _vpp(arguments)
    has_unfused_attention = "unfused" in str(arguments.get("attention_backend"))
    return {
        **{field: arguments.get(name) for field, name in ARGUMENT_BY_FIELD.items()},
        **_sharding(arguments),
        **_recompute(arguments),
        **_precision(arguments),
        "vpp": vpp,
        "pp_schedule": "interleaved" if vpp > 1 else "1f1b",
        "offload": _offload(arguments),
        "attention_kernel": "math" if has_unfused_attention else "flash",
        "optimizer": OPTIMIZER_NAMES.get(arguments["optimizer"], arguments["optimizer"]),
    }


def _vpp(arguments: Arguments) -> Any:
    return arguments.get(ARGUMENT_BY_FIELD["vpp"]) or 1


def _sharding(arguments: Arguments) -> dict[str, Any]:
    zero = 3 if arguments.get("use_torch_fsdp2") else int(arguments["use_distributed_optimizer"])
    if arguments.get("use_megatron_fsdp") or arguments.get("use_custom_fsdp"):
        zero = ZERO_BY_STRATEGY[arguments["data_parallel_sharding_strategy"]]
    replicas = arguments.get("num_distributed_optimizer_instances") or 1
    if replicas == 1:
        return {"zero": zero}
    ranks = arguments["data_parallel_size"] * arguments.get("context_parallel_size", 1)
    return {"zero": zero, "shard_group": ranks // replicas}


def _recompute(arguments: Arguments) -> dict[str, Any]:
    granularity = arguments["recompute_granularity"]
    if granularity == "selective":
        # This stands for any list of modules. A list other than the default is a kept setting.
        return {"recompute": "attention"}
    if granularity == "full" and arguments["recompute_method"] == "block":
        chunks = arguments["pipeline_model_parallel_size"] * _vpp(arguments)
        recomputed_layers = arguments["recompute_num_layers"]
        layers_per_chunk = math.ceil(arguments["num_layers"] / chunks)
        share = min(1, recomputed_layers / layers_per_chunk)
        return {"recompute": "full", "recompute_share": share}
    return {"recompute": granularity or "none"}


def _precision(arguments: Arguments) -> dict[str, Any]:
    if arguments["bf16"]:
        dtype = "bf16"
    elif arguments["fp16"]:
        dtype = "fp16"
    else:
        dtype = "fp32"
    grad_dtype = "fp32" if arguments["accumulate_allreduce_grads_in_fp32"] else dtype
    fields = {"precision": dtype, "grad_dtype": grad_dtype}

    if arguments.get("fp4"):
        fields["precision"] = "nvfp4"
    elif arguments.get("fp8") and arguments.get("fp8_recipe") == "mxfp8":
        fields["precision"] = "mxfp8"
    elif arguments.get("fp8"):
        fields["precision"] = "fp8"
        # Delayed scaling has one scale for each tensor too.
        fields["scaling"] = arguments.get("fp8_recipe", "delayed").replace("delayed", "tensorwise")
    if fields["precision"] != dtype and arguments.get("first_last_layers_bf16"):
        fields["bf16_last_layers"] = arguments["num_layers_at_end_in_bf16"]
    return fields


def _offload(arguments: Arguments) -> str:
    parts = []
    # Single modules can also be offloaded in a pipeline or beside recompute, unlike whole layers.
    # That is only a kept setting.
    is_plain = (
        arguments.get(ARGUMENT_BY_FIELD["pp"]) == 1 and not arguments["recompute_granularity"]
    )
    offloads_modules = is_plain and arguments.get("fine_grained_activation_offloading")
    if arguments.get("cpu_offloading_num_layers") or offloads_modules:
        parts.append("activations")
    if arguments.get("optimizer_cpu_offload"):
        parts.append("optimizer")
    return "+".join(parts) or "none"
