"""A rank's share of the trained parameters, part by part, and how ZeRO-1 would deal it out at any depth."""

import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import nn

from ..blocks.experts import Experts
from ..training import Training
from ..weights import local
from .segments import Place, number_of


class Shard(NamedTuple):
    elements: int
    size_bytes: int
    routed: bool  # it has an expert's peers


class Shares:
    def __init__(self, training: Training) -> None:
        meshes, self._model = training.meshes, training.decoder.model
        self._ranks = {False: meshes.dense.optimizer_state.size()}
        routed: set[nn.Parameter] = set()
        if meshes.experts is not None:
            self._ranks[True] = meshes.experts.optimizer_state.size()
            routed = {
                each
                for chunk in training.chunks
                for part in chunk.each(Experts)
                for each in part.parameters()
            }
        parts: list[tuple[Place, nn.Module | None]] = []
        for chunk in training.chunks:
            parts += [("embedding", chunk.embedding), ("embedding", chunk.positions)]
            parts += [("head", chunk.norm), ("head", None if chunk.shares_table else chunk.head)]
            parts += [(number_of(layer), layer) for layer in chunk.layers]
        self._shards: dict[Place, list[Shard]] = {"embedding": [], "head": []}
        for place, module in parts:
            trained = (
                [each for each in module.parameters() if each.requires_grad]
                if module is not None
                else []
            )
            shards = (
                Shard(local(each).numel(), local(each).nbytes, each in routed) for each in trained
            )
            self._shards.setdefault(place, []).extend(shards)

    def elements(self, place: Place) -> int:
        return sum(each.elements for each in self._shards[place])

    def dealt(self, layers: Sequence[int]) -> list[list[list[Shard]]]:
        """For the dense parameters and for the routed ones, each rank's. `layers` may be more than were built."""
        places: list[Place] = ["embedding", "head", *map(self._built_like, layers)]
        shards = [each for place in places for each in self._shards[place]]
        return [
            _dealt((each for each in shards if each.routed == its), ranks)
            for its, ranks in self._ranks.items()
        ]

    def most_dealt_bytes(self, layers: Sequence[int]) -> int:
        return sum(
            max(sum(each.size_bytes for each in hand) for hand in hands)
            for hands in self.dealt(layers)
        )

    def stepped_share(self, layers: Sequence[int], *, busiest: bool) -> float:
        """Of the elements, those that are dealt to the busiest rank, or else to the first."""
        loads = [
            [sum(each.elements for each in hand) for hand in hands] for hands in self.dealt(layers)
        ]
        return sum(max(each) if busiest else each[0] for each in loads) / sum(map(sum, loads))

    def _built_like(self, number: int) -> int:
        dense, built = (
            self._model.dense_layers,
            (each for each in self._shards if isinstance(each, int)),
        )
        return next(
            each for each in built if not self._model.experts or (each < dense) == (number < dense)
        )


def _dealt(shards: Iterable[Shard], ranks: int) -> list[list[Shard]]:
    """As torch does: whole, the largest first, and always to the rank that has least."""
    hands: list[list[Shard]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for shard in sorted(shards, reverse=True):
        load, rank = loads[0]
        hands[rank].append(shard)
        heapq.heapreplace(loads, (load + shard.elements, rank))
    return hands
