"""Read the settings that are really in force from the Trainer's model, optimizer and data loader.

An argument alone proves nothing: a tool may ignore it, or have acted before it was read.
"""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from .arguments import CHECKPOINTING
from .worst_batch import data_loader_of

PRECISION_BY_DTYPE = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")
# From this release, TRL never builds all the logits.
TRL_ALWAYS_CHUNKS = (1, 20)


def settings_in_force(trainer: Any, *, has_own_optimizer: bool) -> dict[str, Any]:
    """Return the fields of `Settings`. Before training begins, some are still only arguments."""
    arguments = trainer.args
    modules = list(trainer.model_wrapped.modules())
    loader = data_loader_of(trainer)
    has_begun = loader is not None
    accumulation = arguments.accelerator_config.gradient_accumulation_kwargs or {}
    return {
        "micro_batch": trainer._train_batch_size // max(1, arguments.n_gpu),
        "accumulation_steps": arguments.gradient_accumulation_steps,
        "checkpointing": (
            any(map(_is_checkpointed, modules))
            or (not has_begun and bool(arguments.gradient_checkpointing))
        ),
        "compile": any(map(_is_compiled, modules)) if has_begun else arguments.torch_compile,
        "chunked_loss": _has_chunked_loss(trainer),
        "in_place_loss": _has_in_place_loss(trainer),
        "expert_kernel": _expert_kernel(model_config(trainer)),
        "tf32": _has_tf32() if arguments.device.type == "cuda" else None,
        **_sharding(trainer),
        **_parallelism(trainer),
        **_precision(trainer),
        "attn_implementation": getattr(model_config(trainer), "_attn_implementation", None),
        "use_liger_kernel": (
            any(map(_is_ligers, modules)) or (not has_begun and arguments.use_liger_kernel)
        ),
        "padding_free": _is_padding_free(trainer),
        "packing": _is_packed(trainer),
        "group_by_length": (
            getattr(arguments, "train_sampling_strategy", None) == "group_by_length"
            or bool(getattr(arguments, "group_by_length", False))
        ),
        "optim": None if has_own_optimizer else _optimizer_name(trainer),
        "dataloader_num_workers": getattr(loader, "num_workers", arguments.dataloader_num_workers),
        "sync_each_batch": bool(accumulation.get("sync_each_batch")),
    }


def model_config(trainer: Any) -> Any:
    """Return the model's config, or None if it is a plain torch module."""
    return getattr(trainer.model, "config", None)


def _is_checkpointed(module: torch.nn.Module) -> bool:
    # FSDP or Axolotl may have wrapped it. FSDP2 puts its own name before that of a class.
    is_wrapped = type(module).__name__.endswith("CheckpointWrapper")
    return is_wrapped or any(vars(module).get(name) is True for name in CHECKPOINTING)


def _is_compiled(module: torch.nn.Module) -> bool:
    return type(module).__name__.endswith("OptimizedModule") or bool(
        vars(module).get("_compiled_call_impl")
    )


def _is_ligers(module: torch.nn.Module) -> bool:
    return str(getattr(module.forward, "__module__", "")).startswith("liger_kernel")


def _tool_setting(trainer: Any, name: str) -> Any:
    """Return a setting that Axolotl, LLaMA-Factory or ms-swift keeps outside the arguments."""
    for holder in ("axolotl_cfg", "template", "data_collator"):
        value = getattr(getattr(trainer, holder, None), name, None)
        if value is not None:
            return value
    return getattr(trainer.args, name, None)


def _has_chunked_loss(trainer: Any) -> bool:
    if type(trainer).__module__.startswith("trl."):
        release = tuple(int(part) for part in sys.modules["trl"].__version__.split(".")[:2])
        if release >= TRL_ALWAYS_CHUNKS:
            return not trainer.args.label_smoothing_factor and trainer.compute_loss_func is None
    if getattr(trainer.args, "loss_type", None) == "chunked_nll":
        return True
    return any(
        _tool_setting(trainer, name) for name in ("chunked_cross_entropy", "cut_cross_entropy")
    )


def _has_in_place_loss(trainer: Any) -> bool:
    arguments = trainer.args
    kernels = getattr(arguments, "liger_kernel_config", None) or {}
    is_asked_for = arguments.use_liger_kernel and kernels.get("cross_entropy")
    return bool(is_asked_for or _tool_setting(trainer, "liger_cross_entropy"))


def _expert_kernel(config: Any) -> str:
    """Return how the model would run experts. Transformers 4 has no choice but the loop."""
    implementation = getattr(config, "_experts_implementation", None)
    return "loop" if implementation in (None, "eager") else "grouped"


def _has_tf32() -> bool:
    matmul = torch.backends.cuda.matmul
    if hasattr(matmul, "fp32_precision"):  # torch refuses the older name once this one is set
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def _is_padding_free(trainer: Any) -> bool:
    if hasattr(trainer, "padding_free"):  # TRL may have turned its argument down.
        return bool(trainer.padding_free)
    is_flattening = "Flattening" in type(trainer.data_collator).__name__
    return is_flattening or bool(_tool_setting(trainer, "padding_free"))


def _is_packed(trainer: Any) -> bool:
    # LLaMA-Factory shows it only in its data.
    columns = getattr(trainer.train_dataset, "column_names", None) or ()
    has_packed_rows = "packing_params" in columns
    names = ("packing", "sample_packing")
    return has_packed_rows or any(_tool_setting(trainer, name) for name in names)


def _optimizer_name(trainer: Any) -> str:
    name = str(getattr(trainer.args.optim, "value", trainer.args.optim))
    groups = getattr(trainer.optimizer, "param_groups", None)
    if name not in TORCH_ADAMW or not groups or "fused" not in groups[0]:
        return name
    return TORCH_ADAMW[bool(groups[0]["fused"])]


def _sharding(trainer: Any) -> dict[str, Any]:
    kind = trainer.accelerator.distributed_type.value
    sharding: dict[str, Any] = {
        "library": "none",
        "offloads_activations": bool(getattr(trainer.args, "activation_offloading", False)),
    }
    if kind == "DEEPSPEED":
        config = trainer.accelerator.state.deepspeed_plugin.deepspeed_config
        zero = config.get("zero_optimization", {})
        overlap = zero.get("overlap_comm")

        def offloads(section: str) -> bool:
            return (zero.get(section) or {}).get("device") in ("cpu", "nvme")

        return sharding | {
            "library": "deepspeed",
            "zero": zero.get("stage", 0),
            "offloads_optimizer": offloads("offload_optimizer"),
            "offloads_parameters": offloads("offload_param") and zero.get("stage") == 3,
            "dp_overlap": overlap if isinstance(overlap, bool) else zero.get("stage") == 3,
            "has_fp32_gradients": config.get("data_types", {}).get("grad_accum_dtype") == "fp32",
            "deepspeed_sizes": {
                key: size for key, size in zero.items() if isinstance(size, (int, float, str))
            },
        }
    if kind == "FSDP":
        plugin = trainer.accelerator.state.fsdp_plugin
        offload = plugin.cpu_offload
        is_offloaded = getattr(offload, "offload_params", "CPU" in type(offload).__name__)
        return sharding | {
            "library": f"fsdp{getattr(plugin, 'fsdp_version', 1)}",
            "zero": _fsdp_stage(plugin),
            "offloads_optimizer": bool(is_offloaded or offload is True),
            "offloads_parameters": bool(is_offloaded or offload is True),
        }
    return sharding


def _fsdp_stage(plugin: Any) -> int:
    strategy = plugin.reshard_after_forward
    if getattr(plugin, "fsdp_version", 1) == 2:
        return 3 if strategy else 2
    name = str(plugin.sharding_strategy or strategy).upper()
    if "NO_SHARD" in name:
        return 0
    return 2 if "GRAD_OP" in name or "ZERO2" in name else 3


def _parallelism(trainer: Any) -> dict[str, int]:
    config = getattr(trainer.accelerator, "parallelism_config", None)
    tp, cp, sp = (getattr(config, f"{name}_size", None) or 1 for name in ("tp", "cp", "sp"))
    return {"tp": tp, "cp": max(cp * sp, _tool_setting(trainer, "sequence_parallel_size") or 1)}


def settings_as_loaded(trainer: Any) -> dict[str, bool]:
    """Return the settings that say how the model was loaded.

    Ask before a library has wrapped it.
    """
    weights = list(trainer.model.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    unquantised = [
        weight
        for weight in weights
        if not weight.requires_grad and type(weight).__name__ != "Params4bit"
    ]
    return {
        "has_fp32_weights": _commonest_format(trained) == "fp32",
        "kbit_upcast": _commonest_format(unquantised) == "fp32",
        "has_fp32_base": _commonest_format(unquantised or trained) == "fp32",
        "sharded_loading": _is_loaded_in_shards(_sharding(trainer), weights),
    }


def _is_loaded_in_shards(sharding: dict[str, Any], weights: list[Any]) -> bool:
    if sharding["library"] == "deepspeed":  # It moves a whole model to the device.
        return sharding["zero"] != 3 or any(hasattr(weight, "ds_numel") for weight in weights)
    # FSDP takes a model on the host to the device one layer at a time.
    is_whole = all(weight.is_cuda and type(weight).__name__ != "DTensor" for weight in weights)
    return sharding["library"] == "none" or not is_whole


def _precision(trainer: Any) -> dict[str, Any]:
    mixed = trainer.accelerator.mixed_precision
    precision = _commonest_format(trainer.model.parameters()) if mixed == "no" else mixed
    return {"precision": precision, "is_mixed": mixed != "no"}


def _commonest_format(weights: Iterable[torch.Tensor]) -> str:
    sizes = Counter[str]()
    for weight in weights:
        if weight.dtype in PRECISION_BY_DTYPE:
            sizes[PRECISION_BY_DTYPE[weight.dtype]] += max(1, weight.numel())
    return max(sizes, key=sizes.__getitem__, default="fp32")
