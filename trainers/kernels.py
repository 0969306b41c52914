"""The recipe's choice of kernels for attention and for norms."""

from autotune.schema.recipe import Recipe

from .blocks.core import Core
from .blocks.norm import RMSNorm
from .model import Decoder


def apply_kernels(decoder: Decoder, recipe: Recipe) -> None:
    for core in decoder.each(Core):
        core.keeps_scores = recipe.attention_kernel == "math"
    for norm in decoder.each(RMSNorm):  # LayerNorm is one kernel on every device
        norm.fused = recipe.fused_norm
