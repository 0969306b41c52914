"""Trade time for memory: drop a layer's activations in forward, and compute them again in backward."""

from collections import Counter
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
from autotune.schema.strategies import recomputed_layers

from .blocks.core import Core
from .blocks.experts import SparseMLP
from .blocks.mlp import MLP
from .model import Decoder, Layer, Rotation
from .precision.emulated import EMULATED_MATMUL
from .subclassing import change_class

aten = torch.ops.aten
MATMULS = {
    *(aten.mm.default, aten.addmm.default, aten._grouped_mm.default),
    *(
        aten._scaled_mm.default,
        EMULATED_MATMUL,
        torch.ops.autotune.mx_matmul.default,
        torch.ops.autotune.block_scaled_matmul.default,
    ),
}
ATTENTION_KERNELS = {
    aten._flash_attention_forward.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
}


def _selective_contexts() -> Any:
    """Keep attention's output and every other matmul's, as torchtitan's per-operator policy does."""
    matmuls_seen: Counter[bool] = Counter()

    def policy(
        context: SelectiveCheckpointContext, op: Any, *args: Any, **kwargs: Any
    ) -> CheckpointPolicy:
        matmuls_seen[context.is_recompute] += op in MATMULS
        keep = op in ATTENTION_KERNELS or (
            op in MATMULS and matmuls_seen[context.is_recompute] % 2 == 1
        )
        return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


class Recomputed(nn.Module):
    def __init__(self, layer: nn.Module, *, selective: bool) -> None:
        super().__init__()
        self.layer = layer
        self.selective = selective

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        run = partial(
            checkpoint, self.layer, x_BSD, rotation, use_reentrant=False, preserve_rng_state=False
        )
        out_BSD: Tensor = run(context_fn=_selective_contexts) if self.selective else run()
        return out_BSD


class _RecomputedPart(nn.Module):
    """Checkpoints the `forward` of the base class that follows it. A wrapper would rename the part's weights."""

    def forward(self, *inputs: Any) -> Tensor:
        output: Tensor = checkpoint(
            super().forward, *inputs, use_reentrant=False, preserve_rng_state=False
        )
        return output


class RecomputedCore(_RecomputedPart, Core):
    """`recompute=attention`."""


class RecomputedMLP(_RecomputedPart, MLP):
    """`recompute=mlp` in a dense layer."""


class RecomputedSparseMLP(_RecomputedPart, SparseMLP):
    """`recompute=mlp` in a layer with experts."""


def apply_recompute(decoder: Decoder, recipe: Recipe) -> None:
    """With a share, the first layers: by the time that backward reaches them, the others have freed their memory."""
    if recipe.recompute == "none":
        return
    numbers = decoder.span[: recomputed_layers(recipe.recompute_share, len(decoder.span))]
    for index, layer in enumerate(each for each in decoder.each(Layer) if each.number in numbers):
        if recipe.recompute == "attention":
            [core] = [module for module in layer.modules() if isinstance(module, Core)]
            change_class(core, RecomputedCore)
        elif recipe.recompute == "mlp":
            is_sparse = isinstance(layer.mlp, SparseMLP)
            change_class(layer.mlp, RecomputedSparseMLP if is_sparse else RecomputedMLP)
        else:
            decoder.layers[index] = Recomputed(layer, selective=recipe.recompute == "selective")
