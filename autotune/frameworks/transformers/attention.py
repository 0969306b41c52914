"""Translate between `recipe.attention_kernel` and transformers' `attn_implementation`."""

import re

IMPLEMENTATIONS = {
    "flash2": "flash_attention_2",
    "flash3": "flash_attention_3",
    "flash4": "flash_attention_4",
    "flex": "flex_attention",
    "math": "eager",
}
# A hub kernel may have a revision or a function after its name.
HUB_FLASH_ATTENTION = re.compile(r"kernels-community/(?:vllm-)?flash-attn([234])(?:[@:].*)?")
CUDNN_IN_THE_SCRIPT = (
    "Call trainer.train() inside torch.nn.attention.sdpa_kernel(SDPBackend.CUDNN_ATTENTION), "
    "even in a script of TRL's. No key chooses cuDNN's attention."
)


def implementation_of(kernel: str, *, is_packed: bool) -> str:
    """Return the `attn_implementation` that runs a kernel. cuDNN's is one of SDPA's back ends."""
    if kernel == "flash" and is_packed:  # Only it keeps packed sequences apart without a mask.
        return IMPLEMENTATIONS["flash2"]
    return IMPLEMENTATIONS.get(kernel, "sdpa")


def kernel_of(implementation: object) -> str:
    """Return the kernel that an `attn_implementation` names, or `flash` if it names none."""
    if from_the_hub := HUB_FLASH_ATTENTION.fullmatch(str(implementation)):
        return f"flash{from_the_hub[1]}"
    kernels = (kernel for kernel, name in IMPLEMENTATIONS.items() if name == implementation)
    return next(kernels, "flash")
