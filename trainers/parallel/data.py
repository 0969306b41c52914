"""Data parallelism and mixed precision both go through FSDP2's machinery.

zero=0 and 1 replicate the weights, and optimizer.py shards the state for 1. zero=2 shards the
weights but keeps the gathered copy from forward to backward. zero=3 frees it and gathers it again,
from the nearer secondary shards if there are any.
"""

import warnings
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from autotune.schema.recipe import Recipe

from ..blocks.experts import Experts
from ..blocks.rope import Rotation
from ..device import DTYPES
from ..internals.fsdp import integer_weights_shardable, replicate, resharding_to
from ..model import Decoder
from .meshes import Peers


class ExpertsUnit(nn.Module):
    """This FSDP unit owns a layer's experts, and gathers them around the whole layer.

    Experts have other data-parallel peers than the rest of the layer. Inside the layer, their
    gather would wait for the router, and per-operator recompute would trip over FSDP's own
    operators.
    """

    def __init__(self, layer: nn.Module, experts: Experts) -> None:
        super().__init__()
        self.layer = layer
        self.experts = experts

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        """Return the layer's output."""
        out_BSD: Tensor = self.layer(x_BSD, rotation)
        return out_BSD


def apply_dp(
    decoder: Decoder,
    recipe: Recipe,
    dp_mesh: DeviceMesh,
    secondary: DeviceMesh | None = None,
    expert_peers: Peers | None = None,
) -> None:
    """Make each layer and each end of the decoder an FSDP unit, replicated or sharded."""
    casts_weights = recipe.precision != "fp32" and recipe.master_weights
    if dp_mesh.size() == recipe.tp == 1 and recipe.zero < 2 and not casts_weights:
        return  # nothing to reduce, gather or cast
    if recipe.steps_on_host:
        return  # the host's optimizer does all three
    # The warning is about in-place operators on a unit's output, and the decoder has none.
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
    make_unit = partial(_make_unit, recipe, dp_mesh, secondary)
    for index, layer in enumerate(decoder.layers):
        experts = next((module for module in layer.modules() if isinstance(module, Experts)), None)
        if experts is None or expert_peers is None:
            make_unit(layer, reshard=True)
        else:
            make_unit(layer, reshard=True, without=set(experts.parameters()))
            decoder.layers[index] = unit = ExpertsUnit(layer, experts)
            _make_unit(recipe, expert_peers.weights, expert_peers.secondary, unit, reshard=True)
    if not decoder.shares_embedding:  # a tied embedding stays with the root
        if decoder.embedding is not None:
            make_unit(decoder.embedding, reshard=True)
        if decoder.head is not None:
            make_unit(decoder.head, reshard=False)  # backward needs it first
    make_unit(decoder, reshard=False)


def _make_unit(
    recipe: Recipe,
    mesh: DeviceMesh,
    secondary: DeviceMesh | None,
    module: nn.Module,
    *,
    reshard: bool,
    without: set[nn.Parameter] | None = None,
) -> None:
    """Make the module an FSDP unit that owns all its parameters but those in `without`.

    `reshard` lets it free its gathered weights between forward and backward, if the recipe does
    that.
    """
    # Master weights stay fp32, as do their gradients once those are reduced. The compute copy is
    # cast.
    policy = MixedPrecisionPolicy(
        param_dtype=DTYPES[recipe.precision], reduce_dtype=DTYPES[recipe.grad_dtype]
    )
    if recipe.zero < 2 or mesh.size() == 1:
        # Frozen weights that are not sharded would only be copied.
        frozen = (parameter for parameter in module.parameters() if not parameter.requires_grad)
        without = {*(without or ()), *frozen}
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "ignored_params": without}
    # Without data-parallel peers, a rank that updates in backward casts its weights again, because
    # keeping their copy would undo half of the saving.
    casts_again = recipe.optimizer_in_backward and recipe.tp == dist.get_world_size()
    # A pipeline would gather the weights again for each micro-batch, so it keeps them.
    reshard = reshard and (recipe.zero == 3 or casts_again) and recipe.pp == 1
    # Replicas hold every gradient until backward ends, even on one rank, so an update in backward
    # would save nothing.
    if recipe.zero < 2 and not recipe.optimizer_in_backward:
        replicate(module, **options)
    elif reshard and secondary is not None:
        with resharding_to(secondary) as ranks, integer_weights_shardable():
            # A secondary group of one rank just keeps the gathered weights.
            fully_shard(module, reshard_after_forward=ranks if ranks > 1 else False, **options)
    else:
        with integer_weights_shardable():
            fully_shard(module, reshard_after_forward=reshard, **options)


def prepare_micro_batch(decoder: Decoder, recipe: Recipe, *, last: bool) -> None:
    """Tell FSDP which collectives the next micro-batch runs.

    Whatever the ZeRO stage has the memory to put off waits for the step's `last` micro-batch.
    """
    if isinstance(decoder, FSDPModule):
        # A pipeline's schedule puts off everything, and so does a slice of it.
        zero = recipe.zero if recipe.pp == 1 else 0
        decoder.set_requires_gradient_sync(last or zero >= 2)
        decoder.set_requires_all_reduce(last)  # between the shard groups
        decoder.set_reshard_after_backward(last or zero == 3)
