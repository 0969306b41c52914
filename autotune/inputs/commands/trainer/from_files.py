"""Work out a Trainer's set-up from its flags and config files alone. Nothing is run."""

import math
import re
from collections.abc import Mapping
from typing import Any

from autotune.frameworks.deepspeed.quantisation import misread_gradient_notes
from autotune.inputs.commands.documents import read_config, value_at
from autotune.inputs.commands.launchers import launched_ranks, picked_gpus
from autotune.inputs.commands.trainer.stated import Stated
from autotune.inputs.commands.trainer.tasks import stated_method, stated_task_arguments
from autotune.inputs.commands.trainer.unknown_keys import (
    PARAMETER_TARGET_KEYS,
    SHARDING_KEYS,
    unknown_key_notes,
)
from autotune.inputs.commands.words import UserCommand
from autotune.inputs.config.deepspeed_json import OFFLOAD_DEVICES
from autotune.inputs.config.jobs import parse_lora_targets
from autotune.inputs.config.typed import build, convert
from autotune.inputs.files import exists, user_path
from autotune.schema.adapters import DEFAULT_TARGETS
from autotune.schema.reports import Settings, Setup
from autotune.workload.blocks.experts import EXPERTS_PATH

SWITCHED_ON_OR_OFF = (
    *("checkpointing", "compile", "chunked_loss", "offloads_activations", "use_liger_kernel"),
    *("padding_free", "packing", "group_by_length"),
)
# The configs that TRL and ms-swift ship are named like zero3_offload.
SHIPPED_ZERO = re.compile(r"zero_?(?P<stage>[0-3])(?P<offload>.*offload)?")
# Where ms-swift's differ from DeepSpeed's defaults, by their stage. TRL's state none of these.
SWIFT_ZERO_SECTIONS: dict[int, dict[str, Any]] = {
    **{stage: {"reduce_bucket_size": 2 * 10**8} for stage in (0, 1, 2)},
    3: {"reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto", "overlap_comm": False},
}
SHIPPED_RANKS = 8  # in each of TRL's configs for several GPUs
SWIFT_GLOBAL_BATCH = 16  # ms-swift accumulates up to this unless it is told otherwise
DEEPSPEED_MICRO_BATCH = "train_micro_batch_size_per_gpu"
DTYPE_IN_KEYWORDS = "model_init_kwargs.dtype"
ATTENTION_IN_KEYWORDS = "model_init_kwargs.attn_implementation"
ASSUMED_BATCH = (
    "The command does not state per_device_train_batch_size, so the Trainer's default is assumed. "
    "If your script sets such arguments itself, add them here as flags."
)


def setup_from_files(stated: Stated, command: UserCommand) -> tuple[Setup, list[str]]:
    """Return the set-up, and notes on what could not be read."""
    launch = _launch_values(stated)
    sharding, sharding_config = _sharding(stated, launch)
    adapter = _adapter(stated)
    ranks = _ranks(stated, command, launch)
    # DeepSpeed refuses a size that is not its config's, so that stands for one that is not stated.
    deepspeed = launch | sharding_config if sharding["library"] == "deepspeed" else {}
    values = {name: bool(stated.setting(name)) for name in SWITCHED_ON_OR_OFF}
    if str(stated.setting("group_by_length")) not in ("True", "False"):  # another sampler
        values["group_by_length"] = False
    if stated.tool.name == "trl":  # Its current release always computes the loss in chunks.
        values["chunked_loss"] = True
    values["checkpointing"] |= bool(_fsdp_option(sharding_config, "activation_checkpointing"))
    accumulation = value_at(stated.values, "accelerator_config.gradient_accumulation_kwargs")
    settings = build(
        Settings,
        stated.config_path or "the command",
        {
            **values,
            **{name: stated.setting(name) for name in ("optim", "dataloader_num_workers")},
            "attn_implementation": _attention(stated),
            **_batch(stated, deepspeed, ranks),
            **sharding,
            **_precision(stated, launch, deepspeed),
            **_kernels(stated),
            "sync_each_batch": bool(value_at(accumulation, "sync_each_batch")),
        },
    )
    method = stated_method(stated, command)
    setup = Setup(
        tool=stated.tool.name,
        tool_version="",
        settings=settings,
        model_name=str(stated.setting("model") or ""),
        adapter=adapter,
        lora_rank=convert("the LoRA rank", stated.setting("lora_rank"), int),
        lora_targets=_lora_targets(stated),
        method=method,
        task_arguments=stated_task_arguments(stated, method),
        arguments={key: stated.values.get(key) for key in SHARDING_KEYS},
        ranks=ranks,
        ranks_per_node=launched_ranks(command).per_node,
        examples_per_step=_size(deepspeed, "train_batch_size"),
    )
    notes = list(unknown_key_notes(stated, sharding_config))
    notes += misread_gradient_notes(sharding_config, settings.precision)
    has_micro_batch = stated.key_for("micro_batch") or _size(deepspeed, DEEPSPEED_MICRO_BATCH)
    if stated.tool.name == "transformers" and not has_micro_batch:
        notes.append(ASSUMED_BATCH)
    return setup, notes


def _launch_values(stated: Stated) -> dict[str, Any]:
    """Return Accelerate's config and the launcher's flags, as one flat mapping."""
    values = dict(stated.accelerate)
    for section in ("fsdp_config", "deepspeed_config"):
        values |= values.pop(section, None) or {}
    return values | stated.launcher_flags


def _ranks(stated: Stated, command: UserCommand, launch: Mapping[str, Any]) -> int | None:
    """Return the devices that the command trains on, or None if it takes all that there are."""
    shipped = None if stated.accelerate_path else stated.values.get("accelerate_config")
    # YAML reads a bare NO as false.
    is_alone = shipped == "single_gpu" or launch.get("distributed_type") in ("NO", False)
    if is_alone and not launch.get("multi_gpu"):
        return 1
    named = (
        launched_ranks(command).total
        or launch.get("num_processes")
        or _torchrun_ranks(launch)
        or (SHIPPED_RANKS if shipped else picked_gpus(command))
    )
    ranks: int | None = convert("num_processes", named, int | None)
    return ranks


def _batch(stated: Stated, deepspeed: Mapping[str, Any], ranks: int | None) -> dict[str, Any]:
    """Return the micro-batch and the accumulation steps."""
    micro_batch, steps = stated.setting("micro_batch"), stated.setting("accumulation_steps")
    if not stated.key_for("micro_batch"):
        micro_batch = _size(deepspeed, DEEPSPEED_MICRO_BATCH) or micro_batch
    if not stated.key_for("accumulation_steps"):
        global_batch = _size(deepspeed, "train_batch_size")
        if stated.tool.name == "swift":
            global_batch = global_batch or SWIFT_GLOBAL_BATCH
        if global_batch and ranks and isinstance(micro_batch, int) and micro_batch > 0:
            steps = math.ceil(global_batch / (micro_batch * ranks))
        steps = _size(deepspeed, "gradient_accumulation_steps") or steps
    return {"micro_batch": micro_batch, "accumulation_steps": steps}


def _size(deepspeed: Mapping[str, Any], key: str) -> int | None:
    """Return a size in DeepSpeed's config, unless it is left to the Trainer with "auto"."""
    size = deepspeed.get(key)
    return size if isinstance(size, int) else None


def _torchrun_ranks(launch: Mapping[str, Any]) -> int | None:
    per_node, nodes = launch.get("nproc_per_node"), launch.get("nnodes", 1)
    return per_node * nodes if isinstance(per_node, int) and isinstance(nodes, int) else None


def _sharding(stated: Stated, launch: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the sharding's fields of `Settings`, and the config that they were read from."""
    values = stated.values
    shipped = str(values.get("accelerate_config", "")) if not stated.accelerate_path else ""
    deepspeed = values.get("deepspeed") or launch.get("deepspeed_config_file")
    if deepspeed or "zero" in shipped:
        config = _deepspeed_config(stated, deepspeed or shipped)
        # The Trainer's own argument always loads in shards.
        return _zero_fields(config, {} if values.get("deepspeed") else launch), config
    if launch.get("use_deepspeed") or launch.get("distributed_type") == "DEEPSPEED":
        zero = {"stage": launch.get("zero_stage", 2)}
        for part in ("optimizer", "param"):
            zero[f"offload_{part}"] = {"device": launch.get(f"offload_{part}_device")}
        return _zero_fields({"zero_optimization": zero}, launch), {}
    if values.get("fsdp") or values.get("fsdp_config") or "fsdp" in shipped:
        config = _as_mapping(values.get("fsdp_config"))
        return _fsdp_fields(values | config, str(values.get("fsdp") or shipped)), config
    if launch.get("use_fsdp") or launch.get("distributed_type") == "FSDP":
        config = {key: value for key, value in launch.items() if key.startswith("fsdp_")}
        return _fsdp_fields({"fsdp_version": 1} | config, ""), config
    return {"library": "none"}, {}


def _deepspeed_config(stated: Stated, value: Any) -> dict[str, Any]:
    shipped = SHIPPED_ZERO.fullmatch(str(value).removeprefix("deepspeed_"))
    if not shipped or exists(user_path(str(value))):
        return _as_mapping(value)
    device = {"device": "cpu" if shipped["offload"] else "none"}
    zero = {"stage": int(shipped["stage"]), "offload_optimizer": device, "offload_param": device}
    if stated.tool.name == "swift":
        zero |= SWIFT_ZERO_SECTIONS[int(shipped["stage"])]
    return {"zero_optimization": zero}


def _as_mapping(value: Any) -> dict[str, Any]:
    """Return a key's nested values, which may be in a file that it names."""
    if isinstance(value, str):
        return read_config(user_path(value))
    return value if isinstance(value, dict) else {}


def _zero_fields(config: Mapping[str, Any], launch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `Settings` for DeepSpeed's config, and the launch that starts it."""
    zero = config.get("zero_optimization") or {}
    stage, overlap = zero.get("stage", 0), zero.get("overlap_comm")
    return {
        "library": "deepspeed",
        "zero": stage,
        "offloads_optimizer": value_at(zero, "offload_optimizer.device") in OFFLOAD_DEVICES,
        "offloads_parameters": value_at(zero, "offload_param.device") in OFFLOAD_DEVICES
        and stage == 3,
        "sharded_loading": stage != 3 or launch.get("zero3_init_flag") is not False,
        "dp_overlap": overlap if isinstance(overlap, bool) else stage == 3,
        "has_fp32_gradients": value_at(config, "data_types.grad_accum_dtype") == "fp32",
        "deepspeed_sizes": zero,
    }


def _fsdp_fields(config: Mapping[str, Any], options: str) -> dict[str, Any]:
    """`options` is the Trainer's `fsdp` argument, such as "full_shard auto_wrap offload"."""
    named = (_fsdp_option(config, key) for key in ("reshard_after_forward", "sharding_strategy"))
    strategy = str(next((value for value in named if value is not None), options)).lower()
    zero = 3
    if "no_shard" in strategy:
        zero = 0
    elif strategy in ("false", "2") or "grad_op" in strategy or "zero2" in strategy:
        zero = 2
    is_offloaded = "offload" in options or any(
        _fsdp_option(config, key) for key in ("offload_params", "cpu_offload")
    )
    return {
        "library": "fsdp1"
        if _fsdp_option(config, "version") == 1 or "fsdp1" in options
        else "fsdp2",
        "zero": zero,
        "offloads_optimizer": is_offloaded,
        "offloads_parameters": is_offloaded,
    }


def _fsdp_option(config: Mapping[str, Any], key: str) -> Any:
    return config.get(key, config.get(f"fsdp_{key}"))


def _precision(
    stated: Stated, launch: Mapping[str, Any], deepspeed: Mapping[str, Any]
) -> dict[str, Any]:
    mixed = launch.get("mixed_precision") or "no"
    if stated.setting("fp16") or value_at(deepspeed, "fp16.enabled") is True:
        mixed = "fp16"
    elif stated.setting("bf16") or value_at(deepspeed, "bf16.enabled") is True:
        mixed = "bf16"
    # With "auto", the weights keep the checkpoint's dtype, which is nearly always BF16.
    dtype = {"float32": "fp32", "float16": "fp16"}.get(_dtype(stated), "bf16")
    if mixed == "no" and stated.setting("dtype") == "auto":
        dtype = "fp32"  # Axolotl and ms-swift load fp32 if they are told not to mix.
    return {
        "precision": dtype if mixed == "no" else mixed,
        "is_mixed": mixed != "no",
        "has_fp32_weights": dtype == "fp32",
    }


def _dtype(stated: Stated) -> Any:
    """Return the dtype that the model is loaded in. TRL's model_init_kwargs overrule its key."""
    return value_at(stated.values, DTYPE_IN_KEYWORDS) or stated.setting("dtype")


def _attention(stated: Stated) -> Any:
    """Return the attention back end. TRL's model_init_kwargs overrule its key."""
    return value_at(stated.values, ATTENTION_IN_KEYWORDS) or stated.setting("attn_implementation")


def _kernels(stated: Stated) -> dict[str, Any]:
    """Return the fields of `Settings` that choose kernels, and the dtypes that they run in."""
    in_trl = value_at(stated.values, "model_init_kwargs.experts_implementation")
    is_looping = stated.setting("expert_kernel") == "loop" or in_trl == "eager"
    has_ligers = value_at(stated.values, "liger_kernel_config.cross_entropy")
    tf32 = stated.setting("tf32")
    # TRL calls no upcast, but it loads fp32 unless it is given a dtype.
    is_loaded_in_fp32 = stated.tool.name == "trl" and _dtype(stated) == "float32"
    return {
        "expert_kernel": "loop" if is_looping else "grouped",
        "in_place_loss": bool(
            stated.setting("in_place_loss") or (has_ligers and stated.setting("use_liger_kernel"))
        ),
        "tf32": tf32 if isinstance(tf32, bool) else None,
        "kbit_upcast": True if is_loaded_in_fp32 else None,
        "has_fp32_base": is_loaded_in_fp32,
    }


def _adapter(stated: Stated) -> Any:
    adapter = stated.setting("adapter")
    if adapter not in ("lora", "qlora"):
        return "none"
    if stated.setting("quantised") is True:
        return "qlora"
    return "dora" if stated.setting("dora") else adapter


def _lora_targets(stated: Stated) -> tuple[str, ...]:
    values = stated.values
    named = parse_lora_targets(stated.setting("lora_targets"))
    modules = () if values.get("lora_target_linear") else named
    if any(EXPERTS_PATH in str(values.get(key)) for key in PARAMETER_TARGET_KEYS):
        return (*(modules or [DEFAULT_TARGETS]), EXPERTS_PATH)
    return modules
