"""Activation checkpointing trades time for memory.

It drops a layer's activations in forward, and computes them again in backward.
"""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from autotune.schema.recipe import Recipe

from .blocks.core import CoreAttention
from .blocks.experts import SparseMLP
from .blocks.mlp import MLP
from .blocks.rope import Rotation
from .internals.kernels import BLOCK_SCALED_MATMUL, FLEX_ATTENTION, MX_MATMUL
from .model import Decoder, Layer
from .precision.emulated import EMULATED_MATMUL
from .subclassing import change_class

aten = torch.ops.aten
MATMULS = {
    aten.mm.default,
    aten.addmm.default,
    aten._grouped_mm.default,
    aten._scaled_mm.default,
    EMULATED_MATMUL,
    MX_MATMUL,
    BLOCK_SCALED_MATMUL,
}
ATTENTION_KERNELS = {
    aten._flash_attention_forward.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
    *FLEX_ATTENTION,
}


def _selective_contexts() -> Any:
    """Return the contexts of torchtitan's per-operator policy.

    It keeps attention's output and that of every second matmul.
    """
    matmuls_seen: Counter[bool] = Counter()  # forward and the recompute each have a count

    def policy(
        context: SelectiveCheckpointContext, op: Any, *args: Any, **kwargs: Any
    ) -> CheckpointPolicy:
        keep = op in ATTENTION_KERNELS
        if op in MATMULS:
            matmuls_seen[context.is_recompute] += 1
            keep = matmuls_seen[context.is_recompute] % 2 == 1
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class RecomputedLayer(nn.Module):
    """This wrapper checkpoints a whole layer, for `recompute=full` or `selective`."""

    def __init__(self, layer: nn.Module, *, selective: bool) -> None:
        super().__init__()
        self.layer = layer
        self.selective = selective

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        """Return the layer's output, and save only what the policy keeps."""
        run = partial(
            checkpoint, self.layer, x_BSD, rotation, use_reentrant=False, preserve_rng_state=False
        )
        out_BSD: Tensor = run(context_fn=_selective_contexts) if self.selective else run()
        return out_BSD


class _RecomputedPart(nn.Module):
    """This mixin checkpoints the `forward` of the base class that follows it.

    A wrapper would rename the part's weights.
    """

    def forward(self, *inputs: Any) -> Tensor:
        output: Tensor = checkpoint(
            super().forward, *inputs, use_reentrant=False, preserve_rng_state=False
        )
        return output


class RecomputedCoreAttention(_RecomputedPart, CoreAttention):
    """This is core attention under `recompute=attention`."""


class RecomputedMLP(_RecomputedPart, MLP):
    """This is a dense layer's MLP under `recompute=mlp`."""


class RecomputedSparseMLP(_RecomputedPart, SparseMLP):
    """These are a sparse layer's experts under `recompute=mlp`."""


def apply_recompute(decoder: Decoder, recipe: Recipe, numbers: Collection[int]) -> None:
    """Checkpoint the layers with these numbers, or the part of each that the recipe names.

    They are a chunk's first layers: by the time that backward reaches them, the others have freed
    their memory.
    """
    layers = [layer for layer in decoder.modules_of(Layer) if layer.number in numbers]
    for index, layer in enumerate(layers):
        if recipe.recompute == "attention":
            [core] = [module for module in layer.modules() if isinstance(module, CoreAttention)]
            change_class(core, RecomputedCoreAttention)
        elif recipe.recompute == "mlp":
            is_sparse = isinstance(layer.mlp, SparseMLP)
            change_class(layer.mlp, RecomputedSparseMLP if is_sparse else RecomputedMLP)
        else:
            decoder.layers[index] = RecomputedLayer(
                layer, selective=recipe.recompute == "selective"
            )
