"""Read a baseline from the arguments that Megatron-LM prints at the start of a run."""

import math
import re
from pathlib import Path
from typing import Any

from autotune.frameworks.megatron.keys import FLAGS, SHARDING_STRATEGIES
from autotune.schema.errors import BadInput
from autotune.schema.text import decode
from autotune.schema.units import MIB

SEARCHED_BYTES = 16 * MIB  # at the start of a log
# Megatron prints an argument as "  micro_batch_size ........ 2".
ARGUMENT = re.compile(r" (\w+) \.{3,} (.*)")
LITERALS = {"True": True, "False": False, "None": None}
ZERO_BY_STRATEGY = {strategy: zero for zero, strategy in SHARDING_STRATEGIES.items()}
OPTIMIZER_NAMES = {"adam": "adamw", "dist_muon": "muon"}
# Each of these recipe fields has the value of one argument.
ARGUMENT_BY_FIELD = {
    **{field: flag.replace("-", "_") for field, flag in FLAGS.items()},
    "vpp": "virtual_pipeline_model_parallel_size",
}


def megatron_arguments(path: Path) -> dict[str, Any]:
    """Return the arguments that are printed in a log, or none if it is not Megatron's."""
    try:
        with path.open("rb") as file:
            content = file.read(SEARCHED_BYTES)
    except OSError:
        return {}  # the reader of config files comes next, and it reports the error
    try:
        text = decode(content, complete=False)
    except UnicodeDecodeError:
        text = content.decode(errors="replace")
    arguments = {name: _literal(value.strip()) for name, value in ARGUMENT.findall(text)}
    return arguments if ARGUMENT_BY_FIELD["tp"] in arguments else {}


def _literal(text: str) -> Any:
    return int(text) if re.fullmatch(r"\d{1,18}", text) else LITERALS.get(text, text)


def from_megatron(path: Path, arguments: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the recipe fields and the job settings that the arguments in this log stand for."""
    if arguments.get("deepspeed") is True:
        raise BadInput(
            f"{path} is the log of a run under DeepSpeed, whose JSON has the ZeRO stage and the "
            "offload. Name that file, and add the layout, such as baseline.tp=2."
        )
    try:
        fields = _recipe_fields(arguments)
        job = {"seq_len": arguments["seq_length"], "global_batch": arguments["global_batch_size"]}
    except KeyError as error:
        raise BadInput(
            f"{path} has some of Megatron's arguments, but lacks {error}. Give the whole dump."
        ) from error
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise BadInput(
            f"{path} has Megatron's arguments, but with a value that it would not print."
        ) from error
    return fields, job


def _recipe_fields(arguments: dict[str, Any]) -> dict[str, Any]:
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


def _vpp(arguments: dict[str, Any]) -> Any:
    return arguments.get(ARGUMENT_BY_FIELD["vpp"]) or 1


def _sharding(arguments: dict[str, Any]) -> dict[str, Any]:
    zero = 3 if arguments.get("use_torch_fsdp2") else int(arguments["use_distributed_optimizer"])
    if arguments.get("use_megatron_fsdp") or arguments.get("use_custom_fsdp"):
        zero = ZERO_BY_STRATEGY[arguments["data_parallel_sharding_strategy"]]
    replicas = arguments.get("num_distributed_optimizer_instances") or 1
    if replicas == 1:
        return {"zero": zero}
    ranks = arguments["data_parallel_size"] * arguments.get("context_parallel_size", 1)
    return {"zero": zero, "shard_group": ranks // replicas}


def _recompute(arguments: dict[str, Any]) -> dict[str, Any]:
    granularity = arguments["recompute_granularity"]
    if granularity == "selective":
        modules = re.findall(r"\w+", arguments.get("recompute_modules") or "core_attn")
        # Any other list is left for the rules to refuse by name.
        return {"recompute": "attention" if modules == ["core_attn"] else "+".join(modules)}
    if granularity == "full" and arguments["recompute_method"] == "block":
        chunks = arguments["pipeline_model_parallel_size"] * _vpp(arguments)
        recomputed_layers = arguments["recompute_num_layers"]
        layers_per_chunk = math.ceil(arguments["num_layers"] / chunks)
        share = min(1, recomputed_layers / layers_per_chunk)
        return {"recompute": "full", "recompute_share": share}
    return {"recompute": granularity or "none"}


def _precision(arguments: dict[str, Any]) -> dict[str, Any]:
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


def _offload(arguments: dict[str, Any]) -> str:
    parts = []
    activation_arguments = ("cpu_offloading_num_layers", "fine_grained_activation_offloading")
    if any(arguments.get(name) for name in activation_arguments):
        parts.append("activations")
    if arguments.get("optimizer_cpu_offload"):
        parts.append("optimizer")
    return "+".join(parts) or "none"
