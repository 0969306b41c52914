"""Say which attention kernels a Trainer's command can be told to run, and why not the others."""

from typing import get_args

from autotune.frameworks.transformers.attention import IMPLEMENTATIONS, implementation_of, kernel_of
from autotune.frameworks.transformers.keys import LLAMAFACTORY, SWIFT, Tool
from autotune.schema.attention_kernels import PACKAGES
from autotune.schema.recipe import AttentionKernel, Choice
from autotune.schema.reports import Settings, Setup


def kernel_refusals(tool: Tool, setup: Setup, settings: Settings) -> dict[Choice, str]:
    """Return the reason for each kernel that is ruled out. The command's own never is."""
    own = kernel_of(settings.attn_implementation)
    reasons = {
        kernel: _why_not(kernel, tool, setup, settings)
        for kernel in get_args(AttentionKernel)
        if kernel != own
    }
    return {kernel: reason for kernel, reason in reasons.items() if reason}


def implementation_for(kernel: str, settings: Settings) -> str:
    """Return the `attn_implementation` that gives this command the kernel."""
    has_flash_attention = kernel_of(settings.attn_implementation) in PACKAGES
    return implementation_of(kernel, is_packed=_joins_rows(settings) and has_flash_attention)


def _joins_rows(settings: Settings) -> bool:
    return settings.packing or settings.padding_free


def _why_not(kernel: str, tool: Tool, setup: Setup, settings: Settings) -> str | None:
    if kernel in ("flash1", "cudnn"):
        return f"no value of {tool.keys['attn_implementation'].name} chooses {kernel}"
    if tool is LLAMAFACTORY and kernel in ("flash3", "flash4", "flex"):
        return "LLaMA-Factory's flash_attn takes only disabled, sdpa and fa2 for any model"
    if tool is SWIFT and _joins_rows(settings) and kernel in ("flex", "math"):
        return "ms-swift's packing and padding_free need FlashAttention"
    if not setup.argv:  # Only a run shows what the model and the command's Python have.
        return None
    # One flag of the model's class stands for all the versions of FlashAttention.
    implementation = implementation_for(kernel, settings)
    backend = IMPLEMENTATIONS["flash2"] if kernel in PACKAGES else implementation
    if backend not in ("eager", *setup.attention_backends):
        return f"the model's class does not have {implementation}"
    package = PACKAGES.get(kernel)
    if package and package.name.replace("-", "_") not in setup.installed:
        return (
            f"{kernel} needs {package.name}, which the command's Python does not have. "
            f"Install it there with {package.how_to_install}"
        )
    return None
