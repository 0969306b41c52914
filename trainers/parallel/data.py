"""Data parallelism and mixed precision, both through FSDP2's machinery.

zero=0 and 1 replicate the weights (optimizer.py shards the state for 1). zero=2 shards them but keeps the gathered
copy from forward to backward. zero=3 frees it and gathers it again, from a second and nearer copy if there is one.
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
from ..device import DTYPES
from ..internals import integer_weights_shardable, replicate, resharding_to
from ..model import Decoder, Rotation
from .meshes import Peers


class ExpertsUnit(nn.Module):
    """Owns a layer's experts, which have other peers than the rest of it, and gathers them around the whole layer.

    Inside it, the gather would wait for the router, and per-operator recompute would trip over FSDP's own operators.
    """

    def __init__(self, layer: nn.Module, experts: Experts) -> None:
        super().__init__()
        self.layer, self.experts = layer, experts

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        out_BSD: Tensor = self.layer(x_BSD, rotation)
        return out_BSD


def apply_dp(
    decoder: Decoder,
    recipe: Recipe,
    dp_mesh: DeviceMesh,
    second_copy: DeviceMesh | None = None,
    expert_peers: Peers | None = None,
) -> None:
    if (
        dp_mesh.size() == recipe.tp == 1
        and recipe.zero < 2
        and (recipe.precision == "fp32" or not recipe.master_weights)
    ):
        return  # nothing to reduce, gather or cast
    if recipe.steps_on_host:
        return  # that optimizer does all three
    # The warning is about in-place operators on a unit's output, and the decoder has none.
    warnings.filterwarnings("ignore", message="FSDP2-wrapped module .* returned a view tensor")
    make_unit = partial(_make_unit, recipe, dp_mesh, second_copy)
    for index, layer in enumerate(decoder.layers):
        experts = next((module for module in layer.modules() if isinstance(module, Experts)), None)
        if experts is None or expert_peers is None:
            make_unit(layer, reshard=True)
        else:
            make_unit(layer, reshard=True, without=set(experts.parameters()))
            decoder.layers[index] = unit = ExpertsUnit(layer, experts)
            _make_unit(recipe, expert_peers.weights, expert_peers.second_copy, unit, reshard=True)
    if not decoder.shares_table:  # a table that is used at both ends stays with the root
        if decoder.embedding is not None:
            make_unit(decoder.embedding, reshard=True)
        if decoder.head is not None:
            make_unit(decoder.head, reshard=False)  # backward needs it first
    make_unit(decoder, reshard=False)


def _make_unit(
    recipe: Recipe,
    mesh: DeviceMesh,
    second_copy: DeviceMesh | None,
    module: nn.Module,
    *,
    reshard: bool,
    without: set[nn.Parameter] | None = None,
) -> None:
    # Master weights stay fp32, as do their gradients once those are reduced. The copy that computes is cast.
    policy = MixedPrecisionPolicy(
        param_dtype=DTYPES[recipe.precision], reduce_dtype=DTYPES[recipe.grad_dtype]
    )
    if (
        recipe.zero < 2 or mesh.size() == 1
    ):  # frozen weights that nobody shares would only be copied
        frozen = (each for each in module.parameters() if not each.requires_grad)
        without = {*(without or ()), *frozen}
    options: dict[str, Any] = {"mesh": mesh, "mp_policy": policy, "ignored_params": without}
    # A pipeline would gather the weights again for each micro-batch, so it keeps them.
    # Alone, a rank that updates in backward casts them again: their copy would undo half of the saving.
    alone = recipe.optimizer_in_backward and recipe.tp == dist.get_world_size()
    reshard = reshard and (recipe.zero == 3 or alone) and recipe.pp == 1
    # Replicas hold every gradient until backward ends, even on one rank, so an update in backward would save nothing.
    if recipe.zero < 2 and not recipe.optimizer_in_backward:
        replicate(module, **options)
    elif reshard and second_copy is not None:
        with resharding_to(second_copy) as ranks, integer_weights_shardable():
            # A copy that one rank has to itself is the gathered one, kept.
            fully_shard(module, reshard_after_forward=ranks > 1 and ranks, **options)
    else:
        with integer_weights_shardable():
            fully_shard(module, reshard_after_forward=reshard, **options)


def prepare_micro_batch(decoder: Decoder, recipe: Recipe, *, last: bool) -> None:
    """Put off until a step's last micro-batch whatever the ZeRO stage has the memory to put off."""
    if isinstance(decoder, FSDPModule):
        zero = (
            recipe.zero if recipe.pp == 1 else 0
        )  # a pipeline's schedule puts off everything, and so its slice does
        decoder.set_requires_gradient_sync(last or zero >= 2)
        decoder.set_requires_all_reduce(last)  # between the shard groups
        decoder.set_reshard_after_backward(last or zero == 3)
