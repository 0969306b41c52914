"""Another framework's settings as recipe fields: Megatron's dump of its arguments, and DeepSpeed's JSON."""

import re
from pathlib import Path
from typing import Any

from autotune.inputs.config.axes import AUTO
from autotune.schema.errors import BadInput
from autotune.schema.text import decode
from autotune.schema.units import MIB

Imported = tuple[dict[str, Any], dict[str, Any]]
"""Recipe fields, and what the file says of the job."""

DEEPSPEED_KEYS = frozenset(
    {"zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size"}
)
HEAD_BYTES = 16 * MIB  # of a log, in which the dump is looked for
ARGUMENT = re.compile(r" (\w+) \.{3,} (.*)")
LITERALS = {"True": True, "False": False, "None": None}
ZERO_BY_STRATEGY = {"no_shard": 0, "optim": 1, "optim_grads": 2, "optim_grads_params": 3}
MEGATRON_FIELDS = {
    "tp": "tensor_model_parallel_size",
    "cp": "context_parallel_size",
    "pp": "pipeline_model_parallel_size",
    "micro_batch": "micro_batch_size",
    "vpp": "virtual_pipeline_model_parallel_size",
    "ep": "expert_model_parallel_size",
    "sequence_parallel": "sequence_parallel",
    "tp_overlap": "tp_comm_overlap",
    "fused_loss": "cross_entropy_loss_fusion",
}


def megatron_arguments(path: Path) -> dict[str, Any]:
    """Those that it prints as it starts, anywhere in a log. Empty if the file has none."""
    try:
        with path.open("rb") as file:
            content = file.read(HEAD_BYTES)
        text = decode(content, complete=False)
    except UnicodeDecodeError:
        text = content.decode(errors="replace")
    except OSError:
        return {}  # the next reader says why
    found = {name: _literal(value.strip()) for name, value in ARGUMENT.findall(text)}
    return found if MEGATRON_FIELDS["tp"] in found else {}


def _literal(text: str) -> Any:
    return int(text) if re.fullmatch(r"\d{1,18}", text) else LITERALS.get(text, text)


def from_megatron(path: Path, arguments: dict[str, Any]) -> Imported:
    if arguments.get("deepspeed") is True:
        raise BadInput(
            f"{path} is of a run under DeepSpeed, whose JSON has the ZeRO stage and the offload. Name that file, and "
            "add the layout, such as baseline.tp=2."
        )
    try:
        fields = {field: arguments.get(name) for field, name in MEGATRON_FIELDS.items()}
        fields |= _sharding(arguments) | _recompute(arguments) | _precision(arguments)
        vpp = fields["vpp"] or 1
        fields |= {"vpp": vpp, "pp_schedule": "interleaved" if vpp > 1 else "1f1b"}
        activations = arguments.get("cpu_offloading_num_layers") or arguments.get(
            "fine_grained_activation_offloading"
        )
        fields["offload"] = _joined(
            activations=activations, optimizer=arguments.get("optimizer_cpu_offload")
        )
        fields["attention_kernel"] = (
            "math" if "unfused" in str(arguments.get("attention_backend")) else "flash"
        )
        fields["optimizer"] = {"adam": "adamw", "dist_muon": "muon"}.get(
            arguments["optimizer"], arguments["optimizer"]
        )
        return fields, {
            "seq_len": arguments["seq_length"],
            "global_batch": arguments["global_batch_size"],
        }
    except KeyError as error:
        raise BadInput(
            f"{path} has some of Megatron's arguments, but lacks {error}. Give the whole dump."
        ) from error
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise BadInput(
            f"{path} has Megatron's arguments, but with a value that it would not print."
        ) from error


def _sharding(arguments: dict[str, Any]) -> dict[str, Any]:
    zero = 3 if arguments.get("use_torch_fsdp2") else int(arguments["use_distributed_optimizer"])
    if arguments.get("use_megatron_fsdp") or arguments.get("use_custom_fsdp"):
        zero = ZERO_BY_STRATEGY[arguments["data_parallel_sharding_strategy"]]
    if (copies := arguments.get("num_distributed_optimizer_instances") or 1) == 1:
        return {"zero": zero}
    ranks = arguments["data_parallel_size"] * arguments.get("context_parallel_size", 1)
    return {"zero": zero, "shard_group": ranks // copies}


def _recompute(arguments: dict[str, Any]) -> dict[str, Any]:
    granularity = arguments["recompute_granularity"]
    if granularity == "selective":
        modules = re.findall(r"\w+", arguments.get("recompute_modules") or "core_attn")
        # Any other list is left for the rules to refuse by name.
        return {"recompute": "attention" if modules == ["core_attn"] else "+".join(modules)}
    if granularity == "full" and arguments["recompute_method"] == "block":
        chunks = arguments["pipeline_model_parallel_size"] * (
            arguments.get(MEGATRON_FIELDS["vpp"]) or 1
        )
        share = arguments["recompute_num_layers"] / -(-arguments["num_layers"] // chunks)
        return {"recompute": "full", "recompute_share": min(1, share)}
    return {"recompute": granularity or "none"}


def _precision(arguments: dict[str, Any]) -> dict[str, Any]:
    wide = "bf16" if arguments["bf16"] else "fp16" if arguments["fp16"] else "fp32"
    fields = {
        "precision": wide,
        "grad_dtype": "fp32" if arguments["accumulate_allreduce_grads_in_fp32"] else wide,
    }
    if arguments.get("fp4"):
        fields["precision"] = "nvfp4"
    elif arguments.get("fp8") and arguments.get("fp8_recipe") == "mxfp8":
        fields["precision"] = "mxfp8"
    elif arguments.get("fp8"):  # delayed scaling is by tensor too
        fields |= {
            "precision": "fp8",
            "scaling": arguments.get("fp8_recipe", "delayed").replace("delayed", "tensorwise"),
        }
    if fields["precision"] != wide and arguments.get("first_last_layers_bf16"):
        fields["bf16_last_layers"] = arguments["num_layers_at_end_in_bf16"]
    return fields


def from_deepspeed(document: dict[str, Any]) -> Imported:
    def setting(key: str) -> Any:
        """None for "auto" too, which the Hugging Face Trainer fills in."""
        value: Any = document
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return None if value == "auto" else value

    micro_batch = setting("train_micro_batch_size_per_gpu")
    homes = {
        part: setting(f"zero_optimization.offload_{part}.device") for part in ("optimizer", "param")
    }
    secondary = setting("zero_optimization.zero_hpz_partition_size")
    in_16_bits = [name for name in ("bf16", "fp16") if setting(f"{name}.enabled")]
    in_16_bits += ["bf16"] * bool(setting("bfloat16.enabled"))
    fields = {
        "micro_batch": AUTO if micro_batch is None else micro_batch,
        "tp": setting("tensor_parallel.autotp_size") or None,
        "cp": setting("sequence_parallel_size"),
        "zero": setting("zero_optimization.stage")
        or int(document.get("zero_optimization") is True),
        "secondary_shard_group": None if secondary in (0, 1) else secondary,
        "offload": _joined(
            activations=setting("activation_checkpointing.cpu_checkpointing"),
            optimizer=homes["optimizer"] in ("cpu", "nvme")
            and homes["param"] not in ("cpu", "nvme"),
            parameters=homes["param"] in ("cpu", "nvme"),
            disk="nvme" in homes.values(),
        ),
        "precision": next(
            iter(in_16_bits), None if _leaves_the_precision_open(document) else "fp32"
        ),
        "grad_dtype": setting("data_types.grad_accum_dtype") or next(iter(in_16_bits), None),
    }
    if batch := setting("train_batch_size"):
        return fields, {"global_batch": batch}
    if (
        steps := document.get("gradient_accumulation_steps", 1)
    ) != "auto" and "train_batch_size" not in document:
        fields["accumulation_steps"] = steps
    return fields, {}


def _leaves_the_precision_open(document: dict[str, Any]) -> bool:
    return any(
        isinstance(each := document.get(name), dict) and each.get("enabled") == "auto"
        for name in ("bf16", "fp16")
    )


def _joined(**parts: object) -> str:
    return "+".join(part for part, is_offloaded in parts.items() if is_offloaded) or "none"
