"""Describe what a rank trains, and on what: the fields of `Setup` that are not its settings."""

import importlib.metadata
import importlib.util
import json
import math
import os
import sys
from typing import Any

import torch

from ..probe import describe_gpus
from .in_force import model_config
from .tasks import describe_task

TOOLS = ("axolotl", "llamafactory", "swift", "trl")  # The first three build on TRL.
OPTIONAL_PACKAGES = ("deepspeed", "liger_kernel", "flash_attn", "bitsandbytes")
# Transformers knows these by their distributions, since FlashAttention 4 has the module of 2.
OPTIONAL_DISTRIBUTIONS = ("flash_attn_3", "flash_attn_4")
# The driver may edit these, so it needs their names in this release and their values.
EDITABLE_ARGUMENTS = (
    *("gradient_checkpointing", "activation_checkpointing", "activation_offloading"),
    *("deepspeed", "fsdp", "fsdp_config", "torch_compile", "use_liger_kernel", "loss_type"),
    *("padding_free", "packing", "group_by_length", "train_sampling_strategy", "bf16", "fp16"),
    *("max_length", "steps_per_generation"),
)
# No speed setting may change these.
HYPERPARAMETERS = (
    *("learning_rate", "lr_scheduler_type", "weight_decay", "max_grad_norm", "seed", "data_seed"),
    *("adam_beta1", "adam_beta2", "adam_epsilon", "generation_batch_size"),
)
DROPOUT_WORDS = ("dropout", "pdrop")
VISIBLE_GPUS_VARIABLES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")


def describe_process(ranks: int, on_gpus: bool) -> dict[str, Any]:
    """Return what any training process can say of itself."""
    return {
        "ranks": ranks,
        "ranks_per_node": int(os.environ.get("LOCAL_WORLD_SIZE", ranks)),
        "gpus": describe_gpus() if on_gpus else [],
        "visible_gpus": [os.environ.get(name) for name in VISIBLE_GPUS_VARIABLES],
        "argv": sys.argv,
    }


def describe_model(model: torch.nn.Module, config: Any) -> dict[str, Any]:
    """Return the model's name, its config and its size."""
    has_config = hasattr(config, "to_dict")
    return {
        "model_name": getattr(config, "_name_or_path", "") or type(model).__name__,
        "model_config": json.loads(config.to_json_string(use_diff=False)) if has_config else {},
        "parameters": sum(
            _elements(weight) for name, weight in model.named_parameters() if "lora_" not in name
        ),
    }


def describe_trainer(trainer: Any) -> dict[str, Any]:
    """Return what a Hugging Face Trainer trains."""
    arguments = trainer.args
    packages = {kind.__module__.partition(".")[0] for kind in type(trainer).__mro__}
    tool = next((tool for tool in TOOLS if tool in packages), "transformers")
    description = {
        **describe_process(arguments.world_size, arguments.device.type == "cuda"),
        **describe_model(trainer.model, model_config(trainer)),
        **_adapter(trainer.model),
        **describe_task(trainer, model_config(trainer)),
        "tool": tool,
        "tool_version": str(getattr(sys.modules[tool], "__version__", "")),
        "replicas_per_rank": max(1, arguments.n_gpu),
        "installed": _installed_packages(),
        "arguments": _values(arguments, EDITABLE_ARGUMENTS),
        "hyperparameters": _values(arguments, HYPERPARAMETERS),
        "attention_backends": _attention_backends(trainer.model),
        "can_checkpoint": getattr(trainer.model, "supports_gradient_checkpointing", False),
        "steps_per_cycle": _steps_per_cycle(arguments),
        "dropout": _highest_dropout(trainer),
    }
    description["arguments"]["accelerator_config"] = _changed_fields(arguments.accelerator_config)
    return description


def _installed_packages() -> list[str]:
    installed = [name for name in OPTIONAL_PACKAGES if importlib.util.find_spec(name)]
    for name in OPTIONAL_DISTRIBUTIONS:
        if list(importlib.metadata.distributions(name=name)):
            installed.append(name)
    return installed


def _steps_per_cycle(arguments: Any) -> int:
    """Return the optimizer steps after which GRPO generates at the same point again."""
    uses = getattr(arguments, "num_iterations", 1)
    micro_batches = (getattr(arguments, "steps_per_generation", None) or 1) * uses
    return int(micro_batches // math.gcd(micro_batches, arguments.gradient_accumulation_steps))


def _values(arguments: Any, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in names if hasattr(arguments, name)}
    return {name: getattr(value, "value", value) for name, value in values.items()}


def _changed_fields(config: Any) -> dict[str, Any]:
    defaults = vars(type(config)())
    return {name: value for name, value in vars(config).items() if value != defaults.get(name)}


def _elements(weight: torch.Tensor) -> int:
    """Return a weight's size, even if ZeRO-3 has taken it apart or it is packed in 4 bits."""
    shape = getattr(getattr(weight, "quant_state", None), "shape", None)
    return int(shape.numel() if shape else getattr(weight, "ds_numel", weight.numel()))


def _adapter(model: Any) -> dict[str, Any]:
    configs = list(getattr(model, "peft_config", {}).values())
    if not configs or not hasattr(configs[0], "r"):
        return {}
    kind = "dora" if getattr(configs[0], "use_dora", False) else "lora"
    if any(type(weight).__name__ == "Params4bit" for weight in model.parameters()):
        kind = "qlora"
    adapted = (name for name, module in model.named_modules() if hasattr(module, "lora_A"))
    targets = sorted({name.rpartition(".")[2] for name in adapted})
    return {"adapter": kind, "lora_rank": configs[0].r, "lora_targets": targets}


def _attention_backends(model: Any) -> list[str]:
    flags = {
        "sdpa": "_supports_sdpa",
        "flash_attention_2": "_supports_flash_attn",
        "flex_attention": "_supports_flex_attn",
    }
    return [name for name, flag in flags.items() if getattr(model, flag, False)]


def _highest_dropout(trainer: Any) -> float:
    rates = [module.p for module in trainer.model.modules() if isinstance(module, torch.nn.Dropout)]
    for name, value in getattr(model_config(trainer), "__dict__", {}).items():
        if name.startswith("attention_") and name.endswith(DROPOUT_WORDS) and value:
            rates.append(value)
    if getattr(trainer.args, "neftune_noise_alpha", None):
        rates.append(0.1)  # Noise on the embeddings moves the loss about as much.
    return float(max(rates, default=0))
