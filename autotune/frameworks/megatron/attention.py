"""Megatron tells Transformer Engine which attention kernel to run, by a back end and a version."""

from dataclasses import replace

from autotune.frameworks.limits import NO_FLASH_1, Limit
from autotune.frameworks.megatron.keys import TARGET_NAME, Arguments, Flags, flag_of
from autotune.schema.kept import KeptSettings
from autotune.schema.model import Model
from autotune.schema.recipe import Recipe

BACKEND, VERSION = "attention_backend", "flash_attention_version"
ARGUMENTS_BY_KERNEL: dict[str, Arguments] = {
    "flash2": {BACKEND: "flash", VERSION: 2},
    "flash3": {BACKEND: "flash", VERSION: 3},
    "flash4": {BACKEND: "flash", VERSION: 4},
    "cudnn": {BACKEND: "fused"},
    "math": {BACKEND: "unfused"},
}
"""The arguments that name each kernel. With any others, Transformer Engine picks: `flash`."""
VARIABLES_BY_BACKEND = {
    "flash": "NVTE_FLASH_ATTN",
    "fused": "NVTE_FUSED_ATTN",
    "unfused": "NVTE_UNFUSED_ATTN",
}

# The reasons are those of `get_attention_backend`, in Transformer Engine 2.22.
LIMITS = (
    NO_FLASH_1,
    Limit("there is no FlexAttention", lambda _, attention_kernel: attention_kernel != "flex"),
    Limit(
        "cp needs a fused attention kernel",
        lambda _, cp, attention_kernel: cp == 1 or attention_kernel != "math",
    ),
    Limit(
        "FlashAttention-3 takes values of another size than the keys only at sizes such as "
        "DeepSeek's 128 and 192",
        lambda problem, attention_kernel: (
            attention_kernel != "flash3" or _suits_flash3(problem.model)
        ),
    ),
)


def lacks_dropout(model: Model, kernel: str) -> bool:
    """Return whether Transformer Engine refuses the kernel if attention has dropout."""
    return kernel in ("flash3", "flash4") or (kernel == "cudnn" and bool(model.sliding_window))


def _suits_flash3(model: Model) -> bool:
    key_dim = model.head_dim + (model.rope_head_dim if model.kv_lora_rank else 0)
    value_dim = model.v_head_dim or model.head_dim
    return key_dim == value_dim or key_dim <= 64 or (128 < key_dim <= 192 and 96 < value_dim <= 128)


def attention_flags(recipe: Recipe) -> Flags:
    """Return the flags that name the recipe's kernel."""
    arguments = ARGUMENTS_BY_KERNEL.get(recipe.attention_kernel, {})
    return {flag_of(name): value for name, value in arguments.items()}


def kernel_of(arguments: Arguments) -> str:
    """Return the `attention_kernel` that the arguments stand for."""
    for kernel, naming in ARGUMENTS_BY_KERNEL.items():
        if all(arguments.get(name) == value for name, value in naming.items()):
            return kernel
    return "flash"


def is_held_by_the_kernel(name: str, arguments: Arguments) -> bool:
    """Return whether `attention_kernel` holds this argument, so that it need not be kept."""
    return name in ARGUMENTS_BY_KERNEL.get(kernel_of(arguments), {})


def with_kernel_kept(kept: KeptSettings | None, kernel: str) -> KeptSettings:
    """Return the kept settings of a baseline whose kernel is to be taken for `flash`."""
    if kept is None:
        kept = KeptSettings(target=TARGET_NAME, arguments={}, made_for={})
    return replace(
        kept,
        arguments=kept.arguments | ARGUMENTS_BY_KERNEL[kernel],
        made_for=kept.made_for | {"attention_kernel": "flash"},
    )


def engine_variables(values: Flags) -> dict[str, str]:
    """Return the variables that Megatron sets for these flags. It refuses other values."""
    backend, version = values.get(flag_of(BACKEND)) or "auto", values.get(flag_of(VERSION))
    is_on = {name: backend in (own, "auto") for own, name in VARIABLES_BY_BACKEND.items()}
    if version:
        is_on |= {f"NVTE_FLASH_ATTN_V{number}": number == version for number in (2, 3, 4)}
    return {name: str(int(value)) for name, value in is_on.items()}
