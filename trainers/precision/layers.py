"""Quantised matmuls in a decoder's layers. They work on a rank's own tensors, so no layout can lose the casts."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from autotune.schema.cluster import Cluster
from autotune.schema.quantised import matrices
from autotune.schema.recipe import LOW_PRECISIONS, Recipe

from ..blocks.experts import Experts
from ..model import Decoder, Layer
from ..subclassing import change_class
from .emulated import emulated_matmul
from .schemes import Product

Matmul = Callable[[Tensor, Tensor, Product], Tensor]


def apply_precision(
    decoder: Decoder, recipe: Recipe, cluster: Cluster, kept: Collection[str]
) -> None:
    """`kept` names the matrices that stay in BF16."""
    if recipe.precision not in LOW_PRECISIONS:
        return
    matmul, quantised = _matmul_for(recipe, cluster), matrices(decoder.model).keys() - kept
    for layer in decoder.each(Layer):
        if layer.number >= decoder.model.layers - recipe.bf16_last_layers:
            continue
        for path, module in layer.named_modules():
            if isinstance(module, Experts) and "experts" in quantised:
                module.linear = partial(quantised_linear, matmul)
            elif (
                isinstance(module, nn.Linear) and path.removesuffix(".0") in quantised
            ):  # a latent's comes first in it
                change_class(module, QuantisedLinear).matmul = matmul


def _matmul_for(recipe: Recipe, cluster: Cluster) -> Matmul:
    if cluster.emulates(recipe.precision, recipe.scaling):
        return partial(emulated_matmul, recipe.format_name)
    from .native import native_matmul  # nothing else here needs torchao

    return partial(native_matmul, recipe.format_name)


def quantised_linear(matmul: Matmul, x_Ti: Tensor, weight_oi: Tensor) -> Tensor:
    """Each gradient has a node of its own, so a backward for one of them, as in zero_bubble, does only its work."""
    # Backward takes them in reverse, and so is done with the weight before an update in backward can change it.
    zeros_To: Tensor = _WeightGradient.apply(x_Ti.detach(), weight_oi, matmul)  # type: ignore[no-untyped-call]
    out_To: Tensor = _Output.apply(x_Ti, weight_oi.detach(), matmul)  # type: ignore[no-untyped-call]
    return out_To + zeros_To


class _Output(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_Ti: Tensor, weight_oi: Tensor, matmul: Matmul) -> Tensor:
        ctx.save_for_backward(weight_oi)
        ctx.matmul = matmul
        return matmul(x_Ti, weight_oi, "output")

    @staticmethod
    def backward(ctx: Any, grad_To: Tensor) -> tuple[Tensor, None, None]:
        [weight_oi] = ctx.saved_tensors
        return ctx.matmul(grad_To, weight_oi.T, "input_gradient"), None, None


class _WeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_Ti: Tensor, weight_oi: Tensor, matmul: Matmul) -> Tensor:
        ctx.save_for_backward(x_Ti)
        ctx.matmul = matmul
        return x_Ti.new_zeros(()).expand(x_Ti.shape[0], weight_oi.shape[0])

    @staticmethod
    def backward(ctx: Any, grad_To: Tensor) -> tuple[None, Tensor, None]:
        [x_Ti] = ctx.saved_tensors
        return None, ctx.matmul(grad_To.T, x_Ti.T, "weight_gradient"), None


class QuantisedLinear(nn.Linear):
    """A linear layer whose three matmuls take their operands in a narrow format."""

    matmul: Matmul

    def forward(self, x: Tensor) -> Tensor:
        if isinstance(self.weight, DTensor):
            return _tensor_parallel_forward(self.matmul, x, self.weight, self.bias)
        return _local_forward(self.matmul, x, self.weight, self.bias)


def _tensor_parallel_forward(
    matmul: Matmul, x: Tensor, weight: DTensor, bias: Tensor | None
) -> Tensor:
    assert isinstance(x, DTensor) and (bias is None or isinstance(bias, DTensor))
    mesh, split = weight.device_mesh, weight.placements[0]
    placement: Placement = (
        Shard(x.ndim - 1) if split.is_shard(0) else Partial() if split.is_shard(1) else Replicate()
    )
    # With a part of the outputs a rank has a term of the input's gradient; with a part of the inputs, of the output.
    local_x = x.to_local(grad_placements=[Partial()] if split.is_shard(0) else None)
    local_bias = None
    if bias is not None:
        local_bias = (
            bias.to_local(grad_placements=[Partial()]) / mesh.size()
            if split.is_shard(1)
            else bias.to_local()
        )
    out = _local_forward(matmul, local_x, weight.to_local(), local_bias)
    return DTensor.from_local(out, mesh, [placement])


def _local_forward(matmul: Matmul, x: Tensor, weight_oi: Tensor, bias_o: Tensor | None) -> Tensor:
    out = quantised_linear(matmul, x.flatten(0, -2), weight_oi).unflatten(0, x.shape[:-1])
    biased: Tensor = out if bias_o is None else out + bias_o
    return biased
