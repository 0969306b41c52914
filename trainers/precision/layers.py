"""This module puts quantised matmuls into a decoder's layers.

They work on a rank's own tensors, so no layout can lose the casts. In the shape suffixes, i counts
a layer's inputs and o its outputs.
"""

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
from ..model import Decoder, Layer, matrix_name
from ..subclassing import change_class
from .emulated import emulated_matmul
from .schemes import Product

Matmul = Callable[[Tensor, Tensor, Product], Tensor]


def apply_precision(
    decoder: Decoder, recipe: Recipe, cluster: Cluster, kept: Collection[str]
) -> None:
    """Quantise the layers' matmuls if the recipe's precision is under 16 bits.

    `kept` names the matrices that stay in BF16.
    """
    if recipe.precision not in LOW_PRECISIONS:
        return
    matmul = _matmul_for(recipe, cluster)
    quantised = matrices(decoder.model).keys() - kept
    for layer in decoder.modules_of(Layer):
        if layer.number >= decoder.model.layers - recipe.bf16_last_layers:
            continue
        for path, module in layer.named_modules():
            if isinstance(module, Experts) and "experts" in quantised:
                module.linear = partial(quantised_linear, matmul)
            elif isinstance(module, nn.Linear) and matrix_name(path) in quantised:
                change_class(module, QuantisedLinear).matmul = matmul


def _matmul_for(recipe: Recipe, cluster: Cluster) -> Matmul:
    if cluster.emulates(recipe.precision, recipe.scaling):
        return partial(emulated_matmul, recipe.format_name)
    from .native import native_matmul  # nothing else here needs torchao

    return partial(native_matmul, recipe.format_name)


def quantised_linear(matmul: Matmul, x_Ti: Tensor, weight_oi: Tensor) -> Tensor:
    """Return x_Ti @ weight_oi.T, with `matmul` for the output and both gradients.

    Each gradient has an autograd node of its own, so a backward for one of them, as in zero_bubble,
    does only its work.
    """
    # Backward takes these two in reverse, and so is done with the weight before an update in
    # backward can change it.
    zeros_To: Tensor = _WeightGradient.apply(x_Ti.detach(), weight_oi, matmul)  # type: ignore[no-untyped-call]
    out_To: Tensor = _Output.apply(x_Ti, weight_oi.detach(), matmul)  # type: ignore[no-untyped-call]
    return out_To + zeros_To


class _Output(torch.autograd.Function):
    """This node computes the output, and in backward the input's gradient."""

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
    """This node outputs zeros, and in backward computes the weight's gradient."""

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
    """This linear layer's three matmuls take their operands in a narrow format."""

    matmul: Matmul

    def forward(self, x: Tensor) -> Tensor:
        """Return the layer's output, as a DTensor if the weight is one."""
        if isinstance(self.weight, DTensor):
            return _tensor_parallel_forward(self.matmul, x, self.weight, self.bias)
        return _local_forward(self.matmul, x, self.weight, self.bias)


def _tensor_parallel_forward(
    matmul: Matmul, x: Tensor, weight: DTensor, bias: Tensor | None
) -> Tensor:
    assert isinstance(x, DTensor) and (bias is None or isinstance(bias, DTensor))
    mesh = weight.device_mesh
    splits_outputs = weight.placements[0].is_shard(0)
    splits_inputs = weight.placements[0].is_shard(1)
    placement: Placement = Replicate()
    if splits_outputs:
        placement = Shard(x.ndim - 1)
    elif splits_inputs:
        placement = Partial()
    # With a part of the outputs, a rank has one term of the input's gradient.
    local_x = x.to_local(grad_placements=[Partial()] if splits_outputs else None)
    local_bias = None
    if bias is not None and splits_inputs:
        # With a part of the inputs it has one term of the output, and adds a share of the bias.
        local_bias = bias.to_local(grad_placements=[Partial()]) / mesh.size()
    elif bias is not None:
        local_bias = bias.to_local()
    out = _local_forward(matmul, local_x, weight.to_local(), local_bias)
    return DTensor.from_local(out, mesh, [placement])


def _local_forward(matmul: Matmul, x: Tensor, weight_oi: Tensor, bias_o: Tensor | None) -> Tensor:
    out = quantised_linear(matmul, x.flatten(0, -2), weight_oi).unflatten(0, x.shape[:-1])
    biased: Tensor = out if bias_o is None else out + bias_o
    return biased
