"""A recipe chooses the kernels for attention and for norms."""

from autotune.schema.recipe import Recipe

from .blocks.core import CoreAttention
from .blocks.norm import RMSNorm
from .model import Decoder


def apply_kernels(decoder: Decoder, recipe: Recipe) -> None:
    """Set `attention_kernel` and `fused_norm` on the decoder's modules."""
    for core in decoder.modules_of(CoreAttention):
        core.keeps_scores = recipe.attention_kernel == "math"
    for norm in decoder.modules_of(RMSNorm):  # LayerNorm is one kernel on every device
        norm.fused = recipe.fused_norm
