"""This module counts a rank's trained parameters, and partitions them as ZeRO-1 would."""

import heapq
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from torch import nn

from ..model import Decoder
from ..training import Training
from ..weights import local_shard
from .segments import Place, number_of


class ParameterShard(NamedTuple):
    """This is the size of a rank's part of one trained parameter."""

    elements: int
    size_bytes: int
    routed: bool  # it belongs to routed experts, which have data-parallel peers of their own


Partition = list[list[ParameterShard]]
"""It lists the shards whose optimizer state each rank owns under ZeRO-1."""


class Shares:
    """This is a rank's share of the trained parameters, by part of the model.

    The methods that take `layers` work at any depth: a layer that was not built counts as a built
    one of its kind.
    """

    def __init__(self, training: Training) -> None:
        meshes = training.meshes
        self._model = training.decoder.model
        self._ranks_by_routed = {False: meshes.dense.optimizer_state.size()}
        routed: set[nn.Parameter] = set()
        if meshes.experts is not None:
            self._ranks_by_routed[True] = meshes.experts.optimizer_state.size()
            routed = set(training.expert_parameters())

        self._shards: dict[Place, list[ParameterShard]] = {"embedding": [], "head": []}
        for chunk in training.chunks:
            for place, module in _parts(chunk):
                self._shards.setdefault(place, []).extend(_trained_shards(module, routed))

    def elements(self, place: Place) -> int:
        """Return the number of trained elements that this rank holds of one part."""
        return _total_elements(self._shards[place])

    def most_owned_bytes(self, layers: Sequence[int]) -> int:
        """Return the bytes of the weights that ZeRO-1's busiest ranks keep optimizer state for."""
        return sum(max(map(_total_bytes, partition)) for partition in self._partitions(layers))

    def stepped_share(self, layers: Sequence[int], *, busiest: bool) -> float:
        """Return the share of elements that ZeRO-1 gives the busiest rank, or else the first."""
        stepped = total = 0
        for partition in self._partitions(layers):
            loads = [_total_elements(shards) for shards in partition]
            stepped += max(loads) if busiest else loads[0]
            total += sum(loads)
        return stepped / total

    def _partitions(self, layers: Sequence[int]) -> list[Partition]:
        """Return the partition of the dense parameters, and that of the routed ones if any."""
        places: list[Place] = ["embedding", "head", *map(self._built_like, layers)]
        shards = [shard for place in places for shard in self._shards[place]]
        return [
            _partition([shard for shard in shards if shard.routed == routed], ranks)
            for routed, ranks in self._ranks_by_routed.items()
        ]

    def _built_like(self, number: int) -> int:
        """Return a layer that was built and has the same parameters as this one."""
        built = [place for place in self._shards if isinstance(place, int)]
        if not self._model.experts:
            return built[0]
        first_sparse = self._model.dense_layers
        return next(other for other in built if (other < first_sparse) == (number < first_sparse))


def _parts(chunk: Decoder) -> list[tuple[Place, nn.Module]]:
    """Return the chunk's modules with their places. A tied embedding is listed once."""
    parts: list[tuple[Place, nn.Module | None]] = [
        ("embedding", chunk.embedding),
        ("embedding", chunk.positions),
        ("head", chunk.norm),
        ("head", None if chunk.shares_embedding else chunk.head),
    ]
    parts += [(number_of(layer), layer) for layer in chunk.layers]
    return [(place, module) for place, module in parts if module is not None]


def _trained_shards(module: nn.Module, routed: set[nn.Parameter]) -> Iterator[ParameterShard]:
    for parameter in module.parameters():
        if parameter.requires_grad:
            shard = local_shard(parameter)
            yield ParameterShard(shard.numel(), shard.nbytes, parameter in routed)


def _total_elements(shards: Iterable[ParameterShard]) -> int:
    return sum(shard.elements for shard in shards)


def _total_bytes(shards: Iterable[ParameterShard]) -> int:
    return sum(shard.size_bytes for shard in shards)


def _partition(shards: Iterable[ParameterShard], ranks: int) -> Partition:
    """Assign whole shards as torch does: the largest first, and always to the least loaded rank."""
    partition: Partition = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for shard in sorted(shards, reverse=True):
        load, rank = loads[0]
        partition[rank].append(shard)
        heapq.heapreplace(loads, (load + shard.elements, rank))
    return partition
