"""Name the keys of a Trainer's command that may bear on speed or memory, and are not understood."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from autotune.frameworks.deepspeed.quantisation import QUANTISED_KEYS
from autotune.frameworks.deepspeed.sizes import SIZES
from autotune.inputs.commands.trainer.stated import Stated
from autotune.inputs.commands.trainer.tasks import METHOD_KEYS, TASK_KEYS

SHARDING_KEYS = ("deepspeed", "fsdp", "fsdp_config", "fsdp_version")
PARAMETER_TARGET_KEYS = ("lora_target_parameters", "target_parameters")
LAUNCH_KEYS = re.compile(
    r"config|config_file|accelerate_config|num_processes|num_machines|nproc_per_node|nnodes"
    r"|num_gpus|num_nodes|distributed_type|mixed_precision|multi_gpu|use_fsdp|use_deepspeed"
    r"|use_cpu|launcher"
    r"|(fsdp_)?(version|reshard_after_forward|sharding_strategy|offload_params|cpu_offload)"
    r"|(fsdp_)?activation_checkpointing|zero_stage|stage|offload_(optimizer|param)(_device)?"
    r"|deepspeed_config_file|gradient_accumulation_steps|train_.*batch_size.*|device|enabled"
    r"|sync_each_batch|lora_target_linear|sdp_attention|zero3_init_flag|overlap_comm"
    r"|grad_accum_dtype|experts_implementation"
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
# These have such a word, and do bear on them.
MISLEADING_KEYS = (
    *("modules_to_save", "lora_modules_to_save", "adapter_name_or_path", "lora_model_dir"),
    *("use_adam_mini", "image_do_pan_and_scan"),
    *("n_samples_per_prompt", "ppo_epochs", "num_ppo_epochs"),
)


def unknown_key_notes(stated: Stated, sharding_config: Mapping[str, Any]) -> Iterator[str]:
    """Yield a note that names them, if there are any."""
    known = {key.name for first in stated.tool.keys.values() for key in first.with_older}
    known |= {*SHARDING_KEYS, *PARAMETER_TARGET_KEYS, *METHOD_KEYS, *TASK_KEYS}
    known |= {*QUANTISED_KEYS, *(size.key for size in SIZES.values())}
    known |= {"num_generations", "gpu_memory_utilization", "tensor_parallel_size"}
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
        is_harmless = HARMLESS_KEYS.search(name) and name not in MISLEADING_KEYS
        if is_harmless or value is None or value is False:
            continue
        if isinstance(value, dict) and name not in SHARDING_KEYS:
            yield from _unknown_keys(value, known, f"{prefix}{name}.")
        elif name not in known and not LAUNCH_KEYS.fullmatch(name):
            yield prefix + name
