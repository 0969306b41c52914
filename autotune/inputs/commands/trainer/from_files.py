"""Work out a Trainer's set-up from its flags and config files alone. Nothing is run."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from autotune.inputs.commands.documents import read_config, value_at
from autotune.inputs.commands.launchers import Ranks
from autotune.inputs.commands.trainer.stated import Stated
from autotune.inputs.config.jobs import parse_lora_targets
from autotune.inputs.config.typed import build, convert
from autotune.inputs.files import exists, user_path
from autotune.schema.reports import Settings, Setup

SWITCHED_ON_OR_OFF = (
    *("checkpointing", "compile", "chunked_loss", "offloads_activations", "use_liger_kernel"),
    *("padding_free", "packing", "group_by_length"),
)
# The configs that TRL and ms-swift ship are named like zero3_offload.
SHIPPED_ZERO = re.compile(r"zero_?(?P<stage>[0-3])(?P<offload>.*offload)?")
SHARDING_KEYS = ("deepspeed", "fsdp", "fsdp_config", "fsdp_version")
LAUNCH_KEYS = re.compile(
    r"config|config_file|accelerate_config|num_processes|num_machines|nproc_per_node|nnodes"
    r"|num_gpus|num_nodes|distributed_type|mixed_precision|multi_gpu|use_fsdp|use_deepspeed"
    r"|use_cpu|launcher"
    r"|(fsdp_)?(version|reshard_after_forward|sharding_strategy|offload_params|cpu_offload)"
    r"|(fsdp_)?activation_checkpointing|zero_stage|stage|offload_(optimizer|param)(_device)?"
    r"|deepspeed_config_file|gradient_accumulation_steps|train_.*batch_size.*|device|enabled"
    r"|sync_each_batch|lora_target_linear|sdp_attention"
)
# A key with one of these as a whole word does not bear on the speed or the memory of a step.
HARMLESS_KEYS = re.compile(
    r"(?:^|_)(?:"
    r"dir|file|path|saves?|log|logging|evals?|evaluation|test|val|predict|report|hub|run_name|resume"
    r"|wandb|mlflow|comet|swanlab|tensorboard|datasets?|template|tokenizer|special_tokens|samples"
    r"|overwrite|preprocessing|learning_rate|lr|warmup|scheduler|decay|adam|betas?|clipping|seed"
    r"|grad_norm|epochs?|max_steps|alpha|dropout|trust_remote|revision|do|timeout|plot|strict|debug"
    r"|system|machine_rank|main|master|rdzv|same_network|compute_environment|tpu|downcast"
    r"|state_dict|print|wall_clock|loss_scale|scale_power|hysteresis|standalone|model_type"
    r")(?:_|$)|_token$|^(?:m|module)$"
)


def setup_from_files(stated: Stated, launched: Ranks) -> tuple[Setup, list[str]]:
    """Return the set-up, and notes on what could not be read."""
    launch = _launch_values(stated)
    sharding, sharding_config = _sharding(stated, launch)
    adapter = _adapter(stated)
    values = {name: bool(stated.setting(name)) for name in SWITCHED_ON_OR_OFF}
    if str(stated.setting("group_by_length")) not in ("True", "False"):  # another sampler
        values["group_by_length"] = False
    if stated.tool.name == "trl":  # Its current release always computes the loss in chunks.
        values["chunked_loss"] = True
    values["checkpointing"] |= bool(_fsdp_option(sharding_config, "activation_checkpointing"))
    accumulation = value_at(stated.values, "accelerator_config.gradient_accumulation_kwargs")
    named = ("micro_batch", "accumulation_steps", "optim", "dataloader_num_workers")
    settings = build(
        Settings,
        stated.config_path or "the command",
        {
            **values,
            **{name: stated.setting(name) for name in (*named, "attn_implementation")},
            **sharding,
            **_precision(stated, launch),
            "sync_each_batch": bool(value_at(accumulation, "sync_each_batch")),
        },
    )
    ranks = launched.total or launch.get("num_processes") or _torchrun_ranks(launch)
    setup = Setup(
        tool=stated.tool.name,
        settings=settings,
        model_name=str(stated.setting("model") or ""),
        adapter=adapter,
        lora_rank=convert("the LoRA rank", stated.setting("lora_rank"), int),
        lora_targets=_lora_targets(stated),
        arguments={key: stated.values.get(key) for key in SHARDING_KEYS},
        ranks=convert("num_processes", ranks, int | None),
        ranks_per_node=launched.per_node,
    )
    return setup, list(_notes(stated, sharding_config))


def _launch_values(stated: Stated) -> dict[str, Any]:
    """Return Accelerate's config and the launcher's flags, as one flat mapping."""
    values = dict(stated.accelerate)
    for section in ("fsdp_config", "deepspeed_config"):
        values |= values.pop(section, None) or {}
    return values | stated.launcher_flags


def _torchrun_ranks(launch: Mapping[str, Any]) -> int | None:
    per_node, nodes = launch.get("nproc_per_node"), launch.get("nnodes", 1)
    return per_node * nodes if isinstance(per_node, int) and isinstance(nodes, int) else None


def _sharding(stated: Stated, launch: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the sharding's fields of `Settings`, and the config that they were read from."""
    values = stated.values
    shipped = str(values.get("accelerate_config", "")) if not stated.accelerate_path else ""
    deepspeed = values.get("deepspeed") or launch.get("deepspeed_config_file")
    if deepspeed or "zero" in shipped:
        config = _deepspeed_config(deepspeed or shipped)
        zero = config.get("zero_optimization") or {}
        devices = [value_at(zero, f"offload_{part}.device") for part in ("optimizer", "param")]
        return _zero_fields(zero.get("stage", 0), *devices), config
    if launch.get("use_deepspeed") or launch.get("distributed_type") == "DEEPSPEED":
        devices = [launch.get(f"offload_{part}_device") for part in ("optimizer", "param")]
        return _zero_fields(launch.get("zero_stage", 2), *devices), {}
    if values.get("fsdp") or values.get("fsdp_config") or "fsdp" in shipped:
        config = _as_mapping(values.get("fsdp_config"))
        return _fsdp_fields(values | config, str(values.get("fsdp") or shipped)), config
    if launch.get("use_fsdp") or launch.get("distributed_type") == "FSDP":
        config = {key: value for key, value in launch.items() if key.startswith("fsdp_")}
        return _fsdp_fields({"fsdp_version": 1} | config, ""), config
    return {"library": "none"}, {}


def _deepspeed_config(value: Any) -> dict[str, Any]:
    shipped = SHIPPED_ZERO.fullmatch(str(value).removeprefix("deepspeed_"))
    if not shipped or exists(user_path(str(value))):
        return _as_mapping(value)
    device = {"device": "cpu" if shipped["offload"] else "none"}
    zero = {"stage": int(shipped["stage"]), "offload_optimizer": device, "offload_param": device}
    return {"zero_optimization": zero}


def _as_mapping(value: Any) -> dict[str, Any]:
    """Return a key's nested values, which may be in a file that it names."""
    if isinstance(value, str):
        return read_config(user_path(value))
    return value if isinstance(value, dict) else {}


def _zero_fields(stage: Any, optimizer_device: Any, parameter_device: Any) -> dict[str, Any]:
    return {
        "library": "deepspeed",
        "zero": stage,
        "offloads_optimizer": optimizer_device in ("cpu", "nvme"),
        "offloads_parameters": parameter_device in ("cpu", "nvme") and stage == 3,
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


def _precision(stated: Stated, launch: Mapping[str, Any]) -> dict[str, Any]:
    mixed = launch.get("mixed_precision") or "no"
    if stated.setting("fp16"):
        mixed = "fp16"
    elif stated.setting("bf16"):
        mixed = "bf16"
    # With "auto", the weights keep the checkpoint's dtype, which is nearly always BF16.
    dtype = {"float32": "fp32", "float16": "fp16"}.get(stated.setting("dtype"), "bf16")
    if mixed == "no" and stated.setting("dtype") == "auto":
        dtype = "fp32"  # Axolotl and ms-swift load fp32 if they are told not to mix.
    return {
        "precision": dtype if mixed == "no" else mixed,
        "is_mixed": mixed != "no",
        "has_fp32_weights": dtype == "fp32",
    }


def _adapter(stated: Stated) -> Any:
    adapter = stated.setting("adapter")
    if adapter not in ("lora", "qlora"):
        return "none"
    if stated.setting("quantised") is True:
        return "qlora"
    return "dora" if stated.setting("dora") else adapter


def _lora_targets(stated: Stated) -> tuple[str, ...]:
    if stated.values.get("lora_target_linear"):
        return ()
    return parse_lora_targets(stated.setting("lora_targets"))


def _notes(stated: Stated, sharding_config: Mapping[str, Any]) -> Iterator[str]:
    known = {key.name for first in stated.tool.keys.values() for key in first.with_older}
    known |= set(SHARDING_KEYS)
    everything = {**stated.accelerate, **stated.launcher_flags, **stated.values, **sharding_config}
    unknown = dict.fromkeys(_unknown_keys(everything, known))
    # These keys are known, but not with such a value.
    for setting, understood in (
        ("adapter", ("none", "lora", "qlora")),
        ("quantised", (True, False)),
    ):
        key = stated.key_for(setting)
        if key and stated.setting(setting) not in understood:
            unknown[f"{key.name}={stated.values[key.name]}"] = None
    if unknown:
        yield (
            "These may bear on speed or memory, and are not understood, so no estimate includes "
            f"them: {', '.join(unknown)}."
        )


def _unknown_keys(values: Mapping[str, Any], known: set[str], prefix: str = "") -> Iterator[str]:
    for key, value in values.items():
        name = str(key)
        if HARMLESS_KEYS.search(name) or value is None or value is False:
            continue
        if isinstance(value, dict) and name not in SHARDING_KEYS:
            yield from _unknown_keys(value, known, f"{prefix}{name}.")
        elif name not in known and not LAUNCH_KEYS.fullmatch(name):
            yield prefix + name
