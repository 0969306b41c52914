"""A recipe chooses the kernels for attention and for norms."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from autotune.schema.attention_kernels import PACKAGES
from autotune.schema.errors import BadInput
from autotune.schema.recipe import Recipe

from .blocks.core import CoreAttention
from .blocks.norm import RMSNorm
from .model import Decoder

# These take the place of FlashAttention-2 behind torch's own operators, under these names.
FLASH_REPLACEMENTS = {"flash3": "FA3", "flash4": "FA4"}


def apply_kernels(decoder: Decoder, recipe: Recipe) -> None:
    """Set `attention_kernel` and `fused_norm` on the decoder's modules."""
    for core in decoder.modules_of(CoreAttention):
        core.kernel = recipe.attention_kernel
    for norm in decoder.modules_of(RMSNorm):  # LayerNorm is one kernel on every device
        norm.fused = recipe.fused_norm


@contextmanager
def flash_replaced(kernel: str) -> Iterator[None]:
    """Have torch's FlashAttention operators run version 3 or 4 in the block, if that is named."""
    if kernel not in FLASH_REPLACEMENTS:
        yield
        return
    try:
        torch.nn.attention.activate_flash_attention_impl(FLASH_REPLACEMENTS[kernel])
    except ImportError as error:
        package = PACKAGES[kernel]
        raise BadInput(
            f"recipe.attention_kernel={kernel} needs {package.name}, which this worker cannot "
            f"import: {error}. Install it with {package.how_to_install}."
        ) from error
    try:
        yield
    finally:
        torch.nn.attention.restore_flash_attention_impl()
