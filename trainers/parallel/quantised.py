"""ZeRO++ gathers weights in int8 and exchanges gradients in int4, as DeepSpeed does.

Both take the place of FSDP's own collectives, whose flat buffers hold a row for each rank with its
shard of every parameter. Only matrices are quantised. block_codes.py has the key to the shapes.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from autotune.schema.recipe import Recipe
from autotune.schema.zeropp import GRADIENT_BITS, WEIGHT_BITS, gradient_block, weight_block

from ..internals.collectives import all_gather_single, reduce_scatter_single
from ..internals.fsdp import DefaultAllGather, DefaultReduceScatter, parameters_of_unit
from ..model import Decoder
from .block_codes import Shard, pack, unpack
from .meshes import Meshes


def apply_quantised_collectives(decoder: Decoder, recipe: Recipe, meshes: Meshes) -> None:
    """Give each FSDP unit the collectives of `recipe.collective_dtype`."""
    if recipe.collective_dtype is None:
        return
    for unit in decoder.modules():
        if not isinstance(unit, FSDPModule):
            continue
        parameters = parameters_of_unit(unit)
        shapes = [parameter.shape for parameter in parameters]
        unit.set_custom_all_gather(QuantisedGather(shapes, dist.get_world_size()))
        if meshes.nodes is not None:  # on one node, DeepSpeed leaves the gradients as they are
            trained = [parameter.shape for parameter in parameters if parameter.requires_grad]
            reduction = QuantisedReduction(trained, meshes.nodes, gradient_dtype(recipe))
            unit.set_custom_reduce_scatter(reduction)


def gradient_dtype(recipe: Recipe) -> torch.dtype:
    """Return the format in which gradients are quantised and added up.

    DeepSpeed always takes fp16. Without a loss scale, that turns gradients under 3e-8 into zeros.
    """
    return torch.half if recipe.precision == "fp16" else torch.bfloat16


def shard_size(shape: torch.Size, ranks: int) -> int:
    """Return the elements of a rank's shard. FSDP pads the rows to a multiple of the ranks."""
    return math.ceil(shape[0] / ranks) * math.prod(shape[1:])


def gradient_shard(shape: torch.Size, ranks: int) -> Shard:
    """Return the size of a gradient's shard, and of its blocks if it is quantised."""
    block = gradient_block(shape[0], math.prod(shape[1:]), ranks) if len(shape) > 1 else None
    return Shard(shard_size(shape, ranks), block)


class QuantisedGather(DefaultAllGather):
    """This is qwZ. Every rank computes on the rounded weights, its own shard's included."""

    def __init__(self, shapes: Sequence[torch.Size], ranks: int) -> None:
        self._shapes = shapes
        self._ranks = ranks

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        async_op: bool = False,
    ) -> None:
        """Gather the shards. The call is in order on FSDP's stream, so it returns no handle."""
        shards = []
        for shape in self._shapes:
            # A secondary copy lies on fewer ranks, so its shards are larger.
            size = shard_size(shape, self._ranks) * self._ranks // group.size()
            shards.append(Shard(size, weight_block(size) if len(shape) > 1 else None))
        sizes = [shard.size for shard in shards]

        sent_B = pack(shards, input_tensor[None].split(sizes, dim=1), WEIGHT_BITS).flatten()
        received = sent_B.new_empty(group.size() * len(sent_B))
        all_gather_single(received, sent_B, group=group)

        targets = output_tensor.view(group.size(), -1).split(sizes, dim=1)
        values = unpack(shards, received.view(group.size(), -1), WEIGHT_BITS, output_tensor.dtype)
        for target_RN, values_RN in zip(targets, values, strict=True):
            target_RN.copy_(values_RN)


class QuantisedReduction(DefaultReduceScatter):
    """This is qgZ: an all-to-all inside each node, and then one between the nodes.

    Sums are taken after dequantising, so a value is rounded twice, where a ring would round it at
    every rank.
    """

    def __init__(self, shapes: Sequence[torch.Size], nodes: DeviceMesh, dtype: torch.dtype) -> None:
        self._shards = [gradient_shard(shape, nodes.size()) for shape in shapes]
        self._nodes = nodes
        self._dtype = dtype

    def __call__(  # type: ignore[override]  # FSDP never asks for a handle
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: dist.ReduceOp.RedOpType,
        async_op: bool = False,
    ) -> None:
        """Leave this rank's shard of the sum or the mean of all ranks' gradients in the output."""
        sizes = [shard.size for shard in self._shards]
        inputs = input_tensor.view(group.size(), -1).split(sizes, dim=1)
        outputs = output_tensor.split(sizes)
        in_blocks = [index for index, shard in enumerate(self._shards) if shard.block]
        others = [index for index, shard in enumerate(self._shards) if not shard.block]
        if in_blocks:
            sums = self._sums([self._shards[i] for i in in_blocks], [inputs[i] for i in in_blocks])
            for index, sum_N in zip(in_blocks, sums, strict=True):
                outputs[index].copy_(sum_N / group.size() if op == dist.ReduceOp.AVG else sum_N)
        if others:
            joined_RN = torch.cat([inputs[index] for index in others], dim=1)
            reduced_N = joined_RN.new_empty(joined_RN.shape[1])
            reduce_scatter_single(reduced_N, joined_RN.flatten(), op=op, group=group)
            parts = reduced_N.split([sizes[index] for index in others])
            for index, part_N in zip(others, parts, strict=True):
                outputs[index].copy_(part_N)

    def _sums(self, shards: Sequence[Shard], gradients: Sequence[Tensor]) -> list[Tensor]:
        """Return this rank's shard of each gradient, summed over all ranks."""
        nodes, local_ranks = self._nodes.shape
        packed = partial(pack, shards, bits=GRADIENT_BITS, dtype=self._dtype)
        unpacked = partial(
            unpack, shards, bits=GRADIENT_BITS, plain_dtype=self._dtype, dtype=self._dtype
        )
        # Each rank of a node collects the shards of the ranks at its own place in every node.
        message = packed(gradients).view(nodes, local_ranks, -1)
        message = _exchanged(message.transpose(0, 1).flatten(0, 1), self._nodes.get_group(1))
        node_sums = (
            _added(values_RN.unflatten(0, (local_ranks, nodes))) for values_RN in unpacked(message)
        )
        message = _exchanged(packed(node_sums), self._nodes.get_group(0))
        return [_added(values_RN) for values_RN in unpacked(message)]


def _exchanged(sent_RB: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Send an equal part of the rows to each rank of the group, and return those received."""
    sent_RB = sent_RB.contiguous()
    received_RB = torch.empty_like(sent_RB)
    dist.all_to_all_single(received_RB, sent_RB, group=group)
    return received_RB


def _added(terms: Tensor) -> Tensor:
    """Return the sum along the first dimension, taken term by term as DeepSpeed does."""
    return reduce(torch.add, terms.unbind())
