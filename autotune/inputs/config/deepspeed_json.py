"""Read a baseline from a DeepSpeed JSON config."""

from typing import Any

from autotune.frameworks.deepspeed.quantisation import (
    collective_dtype_of,
    half_quantised_notes,
    misread_gradient_notes,
)
from autotune.inputs.commands.documents import value_at
from autotune.inputs.config.axes import AUTO
from autotune.schema.errors import BadInput
from autotune.schema.offload import PARAMETERS_ONLY

# A file with any of these keys is taken to be DeepSpeed's.
DEEPSPEED_KEYS = ("zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size")
# The precision that each section enables. The first that is enabled counts.
PRECISION_BY_SECTION = {"bf16": "bf16", "fp16": "fp16", "bfloat16": "bf16"}
OFFLOAD_DEVICES = ("cpu", "nvme")


def is_deepspeed_config(document: dict[str, Any]) -> bool:
    """Return whether the contents of a file are a DeepSpeed config."""
    return any(key in document for key in DEEPSPEED_KEYS)


def from_deepspeed(document: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the recipe fields and the job settings that a DeepSpeed config stands for."""
    micro_batch = _setting(document, "train_micro_batch_size_per_gpu")
    hpz_size = _setting(document, "zero_optimization.zero_hpz_partition_size")
    fields = {
        "micro_batch": AUTO if micro_batch is None else micro_batch,
        "tp": _setting(document, "tensor_parallel.autotp_size") or None,
        "cp": _setting(document, "sequence_parallel_size"),
        "zero": _zero_stage(document),
        "secondary_shard_group": None if hpz_size in (0, 1) else hpz_size,
        "offload": _offload(document),
        **_precision(document),
        "collective_dtype": collective_dtype_of(_zero_stage(document), _zero_section(document)),
    }
    global_batch = _setting(document, "train_batch_size")
    if global_batch:
        return fields, {"global_batch": global_batch}
    steps = document.get("gradient_accumulation_steps", 1)
    if steps != "auto" and "train_batch_size" not in document:
        fields["accumulation_steps"] = steps
    return fields, {}


def deepspeed_notes(document: dict[str, Any]) -> tuple[str, ...]:
    """Return notes on the quantisation in a DeepSpeed config."""
    return (
        *half_quantised_notes(_zero_stage(document), _zero_section(document)),
        *misread_gradient_notes(document, _precision(document)["precision"]),
    )


def _zero_section(document: dict[str, Any]) -> dict[str, Any]:
    section = document.get("zero_optimization")
    return section if isinstance(section, dict) else {}


def _zero_stage(document: dict[str, Any]) -> Any:
    if document.get("zero_optimization") is True:  # an early way to ask for stage 1
        return 1
    return _setting(document, "zero_optimization.stage") or 0


def _offload(document: dict[str, Any]) -> str:
    optimizer_device = _offload_device(document, "offload_optimizer")
    parameter_device = _offload_device(document, "offload_param")
    parts = []
    if _setting(document, "activation_checkpointing.cpu_checkpointing"):
        parts.append("activations")
    if parameter_device in OFFLOAD_DEVICES:
        parts.append("parameters" if optimizer_device in OFFLOAD_DEVICES else PARAMETERS_ONLY)
    elif optimizer_device in OFFLOAD_DEVICES:
        parts.append("optimizer")
    if "nvme" in (optimizer_device, parameter_device):
        parts.append("disk")
    return "+".join(parts) or "none"


def _offload_device(document: dict[str, Any], section: str) -> Any:
    key = f"zero_optimization.{section}.device"
    device = _setting(document, key)
    if device not in (None, "none", *OFFLOAD_DEVICES):
        raise BadInput(f"The baseline's {key} is {device!r}. DeepSpeed takes none, cpu or nvme.")
    return device


def _precision(document: dict[str, Any]) -> dict[str, Any]:
    """Return `precision` and `grad_dtype`. One that the config leaves open is None."""
    grad_dtype = _setting(document, "data_types.grad_accum_dtype") or None
    for section, precision in PRECISION_BY_SECTION.items():
        if _setting(document, f"{section}.enabled"):
            return {"precision": precision, "grad_dtype": grad_dtype or precision}
    is_open = any(value_at(document, key) == "auto" for key in ("bf16.enabled", "fp16.enabled"))
    return {"precision": None if is_open else "fp32", "grad_dtype": grad_dtype}


def _setting(document: dict[str, Any], dotted_key: str) -> Any:
    """Return a value, or None if it is absent or "auto", which Hugging Face's Trainer fills in."""
    value = value_at(document, dotted_key)
    return None if value == "auto" else value
