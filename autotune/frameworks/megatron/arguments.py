"""Read a recipe from Megatron's arguments, whether a log printed them or a command gave them."""

import math
from typing import Any, get_args

from autotune.frameworks.megatron.attention import kernel_of
from autotune.frameworks.megatron.experts import expert_fields
from autotune.frameworks.megatron.keys import FLAGS, SHARDING_STRATEGIES, Arguments
from autotune.frameworks.megatron.stages import stage_layers
from autotune.schema.recipe import StateDtype
from autotune.schema.recompute_modules import joined_modules, modules_of
from autotune.schema.stages import stage_counts, stages_text
from autotune.schema.strategies import recomputed_layers
from autotune.workload.partition import even_sizes

ZERO_BY_STRATEGY = {strategy: zero for zero, strategy in SHARDING_STRATEGIES.items()}
OPTIMIZER_NAMES = {"adam": "adamw", "dist_muon": "muon"}
DEFAULT_MODULES = ["core_attn"]
MOMENT_DTYPES = ("exp_avg_dtype", "exp_avg_sq_dtype")
# Each of these recipe fields has the value of one argument.
ARGUMENT_BY_FIELD = {
    **{field: flag.replace("-", "_") for field, flag in FLAGS.items()},
    "vpp": "virtual_pipeline_model_parallel_size",
}


def recipe_fields(arguments: Arguments) -> dict[str, Any]:
    """Return the recipe fields that the arguments stand for. An absent one is None."""
    vpp = _vpp(arguments)
    return {
        **{field: arguments.get(name) for field, name in ARGUMENT_BY_FIELD.items()},
        **_sharding(arguments),
        **_recompute(arguments),
        **_precision(arguments),
        **expert_fields(arguments),
        "loss_kernel": "in_place" if overwrites_logits(arguments) else None,
        "cuda_graphs": uses_cuda_graphs(arguments),
        "vpp": vpp,
        "pp_schedule": "interleaved" if vpp > 1 else "1f1b",
        "stage_layers": stage_layers(arguments),
        "offload": _offload(arguments),
        **_optimizer_state(arguments),
        "attention_kernel": kernel_of(arguments),
        "optimizer": OPTIMIZER_NAMES.get(arguments["optimizer"], arguments["optimizer"]),
    }


def _vpp(arguments: Arguments) -> Any:
    return arguments.get(ARGUMENT_BY_FIELD["vpp"]) or 1


def overwrites_logits(arguments: Arguments) -> bool:
    """Return whether the loss is Transformer Engine's. The others keep the softmax in fp32."""
    is_fused = arguments.get(ARGUMENT_BY_FIELD["fused_loss"])
    return bool(is_fused) and arguments.get("cross_entropy_fusion_impl") == "te"


def uses_cuda_graphs(arguments: Arguments) -> bool:
    """Return whether CUDA graphs are on, by today's flag or by an older one."""
    is_on_by_older_flag = arguments.get("enable_cuda_graph") or arguments.get("external_cuda_graph")
    return bool(is_on_by_older_flag) or arguments.get("cuda_graph_impl") not in (None, "none")


def uses_megatron_fsdp(arguments: Arguments) -> bool:
    """Return whether Megatron's own FSDP is on, by today's flag or by the older one."""
    return bool(arguments.get("use_megatron_fsdp") or arguments.get("use_custom_fsdp"))


def zero_stage(arguments: Arguments) -> int:
    """Return the ZeRO stage."""
    if arguments.get("use_torch_fsdp2"):
        return 3 if arguments.get("torch_fsdp2_reshard_after_forward", True) else 2
    if uses_megatron_fsdp(arguments):
        return ZERO_BY_STRATEGY[arguments["data_parallel_sharding_strategy"]]
    return int(arguments["use_distributed_optimizer"] or deals_out_matrices(arguments))


def deals_out_matrices(arguments: Arguments) -> bool:
    """Return whether Muon runs in the layer-wise optimizer, where one rank steps each matrix."""
    if arguments.get("optimizer") == "dist_muon":
        return True
    switches = ("use_distributed_optimizer", "use_layer_wise_distributed_optimizer")
    return arguments.get("optimizer") == "muon" and any(map(arguments.get, switches))


def _sharding(arguments: Arguments) -> dict[str, Any]:
    fields: dict[str, Any] = {"zero": zero_stage(arguments)}
    if arguments.get("use_torch_fsdp2"):
        fields["sharding_backend"] = "fsdp2"
    if fields["zero"] >= 2:  # FSDP always overlaps.
        fields["sharded_loading"] = bool(arguments.get("init_model_with_meta_device"))
        fields["dp_overlap"] = True
    else:
        fields["dp_overlap"] = arguments.get("overlap_grad_reduce")
    if fields["zero"] == 1 and deals_out_matrices(arguments):
        fields["balanced_muon"] = arguments.get("layer_wise_param_layout") == "padded"
    replicas = arguments.get("num_distributed_optimizer_instances") or 1
    if replicas > 1:
        ranks = arguments["data_parallel_size"] * arguments.get("context_parallel_size", 1)
        fields["shard_group"] = ranks // replicas
    return fields


def known_modules(arguments: Arguments) -> list[str]:
    """Return those of the recomputed modules that a recipe can name, or else the default one."""
    known = modules_of(
        latent_attention=arguments.get("multi_latent_attention"),
        experts=arguments.get("num_experts"),
        shared_experts=arguments.get("moe_shared_expert_intermediate_size"),
    )
    listed = arguments.get("recompute_modules") or ()
    return [name for name in listed if name in known] or DEFAULT_MODULES


def _recompute(arguments: Arguments) -> dict[str, Any]:
    granularity = arguments["recompute_granularity"]
    if granularity == "selective":
        modules = known_modules(arguments)
        if modules == DEFAULT_MODULES:
            return {"recompute": "attention"}
        return {"recompute": "selective", "recompute_modules": joined_modules(modules)}
    if granularity == "full" and arguments["recompute_method"] == "block":
        return {"recompute": "full", **_recomputed_block(arguments)}
    return {"recompute": granularity or "none"}


def _recomputed_block(arguments: Arguments) -> dict[str, Any]:
    """Return the field that recomputes so many of each chunk's layers, as a share if one does."""
    count, uneven = arguments["recompute_num_layers"], stage_layers(arguments)
    chunks = arguments["pipeline_model_parallel_size"] * _vpp(arguments)
    sizes = stage_counts(uneven) if uneven else even_sizes(arguments["num_layers"], chunks)
    counts = [min(count, size) for size in sizes]
    share = min(1, count / math.ceil(arguments["num_layers"] / chunks))
    if not uneven and counts == [recomputed_layers(share, size) for size in sizes]:
        return {"recompute_share": share}
    return {"stage_recompute": None if counts == list(sizes) else stages_text(counts)}


def _precision(arguments: Arguments) -> dict[str, Any]:
    if arguments["bf16"]:
        dtype = "bf16"
    elif arguments["fp16"]:
        dtype = "fp16"
    else:
        dtype = "fp32"
    grad_dtype = "fp32" if arguments["accumulate_allreduce_grads_in_fp32"] else dtype
    fields: dict[str, Any] = {"precision": dtype, "grad_dtype": grad_dtype}
    # Megatron turns it off under torch's FSDP2.
    can_gather_fp8 = arguments.get("fp8") and not arguments.get("use_torch_fsdp2")
    fields["fp8_param_gather"] = bool(can_gather_fp8 and arguments.get("fp8_param_gather"))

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
    if _offloaded_share(arguments):
        parts.append("optimizer")
    return "+".join(parts) or "none"


def _offloaded_share(arguments: Arguments) -> Any:
    if not arguments.get("optimizer_cpu_offload"):
        return 0
    return arguments.get("optimizer_offload_fraction", 1.0)


def _share_of_offloaded_layers(arguments: Arguments) -> Any:
    """Return the share of the layers that offload activations. All but the last counts as all."""
    offloading, layers = arguments.get("cpu_offloading_num_layers"), arguments.get("num_layers")
    if not offloading or not layers or offloading >= layers - 1:
        return 1.0
    return offloading / layers


def state_dtype(arguments: Arguments) -> str:
    """Return the dtype of AdamW's moments, or the wider one's if they differ.

    An optimizer that is offloaded passes over both flags.
    """
    dtypes = {arguments.get(name, "fp32") for name in MOMENT_DTYPES}
    if arguments.get("optimizer_cpu_offload") or not arguments.get("use_precision_aware_optimizer"):
        return "fp32"
    return next((dtype for dtype in get_args(StateDtype) if dtype in dtypes), "fp32")


def _optimizer_state(arguments: Arguments) -> dict[str, Any]:
    share = _offloaded_share(arguments)
    is_precision_aware = arguments.get("use_precision_aware_optimizer")
    return {
        "offload_share": share or _share_of_offloaded_layers(arguments),
        "optimizer_state_dtype": state_dtype(arguments),
        # An offloaded optimizer needs the same flag, and has none of its savings.
        "precision_aware_optimizer": bool(is_precision_aware and not share),
    }
