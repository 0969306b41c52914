"""Each matrix is stepped by the one rank that owns it, while the other ranks step theirs.

That is how ZeRO-1 runs GaLore and Muon, and what `recipe.balanced_muon` does under any ZeRO stage,
as in Canzona (arXiv 2602.06079).
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from autotune.workload.matrix_owners import MatrixShape, deal

from .muon import Muon, iteration_dtype, orthogonalised

TensorUpdate = Callable[[Tensor, Tensor], None]
"""It updates one weight in place from its gradient."""

Shards = Mapping[nn.Parameter, Tensor]
"""It has this rank's part of each parameter, with its gradient."""


class Piece(NamedTuple):
    """A piece is the rows of a parameter that one rank owns. They are `stacked` whole matrices."""

    parameter: nn.Parameter
    rows: slice
    stacked: int

    @property
    def elements(self) -> int:
        """Its size."""
        return int(self.rows.stop - self.rows.start) * self.parameter.shape[1]


def pieces_by_rank(
    matrices: Mapping[nn.Parameter, int], ranks: int, *, balanced: bool, sharded: bool = False
) -> list[list[Piece]]:
    """Return what each rank owns of the parameters, which stack so many matrices each.

    Only a `balanced` deal takes a stack of experts apart.
    """
    by_shape: dict[MatrixShape, list[Piece]] = defaultdict(list)
    for parameter, stacked in matrices.items():
        rows, columns = parameter.shape
        together = 1 if balanced else stacked
        height = together * rows // stacked
        by_shape[MatrixShape.of(rows // stacked, columns, together)] += [
            Piece(parameter, slice(top, top + height), together) for top in range(0, rows, height)
        ]
    if sharded:
        # The first ranks then get the first experts of every layer, which they hold already.
        for pieces in by_shape.values():
            pieces.sort(key=lambda piece: piece.rows.start / len(piece.parameter))

    counts = {shape: len(pieces) for shape, pieces in by_shape.items()}
    undealt = {shape: iter(pieces) for shape, pieces in by_shape.items()}
    owned = []
    for owners in deal(counts, ranks, balanced=balanced):
        for _ in owners.ranks:
            taken = (islice(undealt[shape], count) for shape, count in owners.counts.items())
            owned.append(_joined(list(chain.from_iterable(taken))))
    return owned


def _joined(pieces: Sequence[Piece]) -> list[Piece]:
    """Return one piece for each parameter. A rank's pieces of one always follow each other."""
    joined: dict[nn.Parameter, Piece] = {}
    for piece in pieces:
        earlier = joined.get(piece.parameter)
        if earlier is not None:
            rows = slice(earlier.rows.start, piece.rows.stop)
            piece = Piece(piece.parameter, rows, earlier.stacked + piece.stacked)
        joined[piece.parameter] = piece
    return list(joined.values())


class ReplicatedOwners:
    """Every rank holds every matrix. Its owner keeps its state, steps it and broadcasts it."""

    def __init__(
        self,
        owned: Sequence[Sequence[Piece]],
        group: dist.ProcessGroup,
        update_of: Callable[[Piece], TensorUpdate],
    ) -> None:
        self._owned = owned
        self._group = group
        self._updates = [(piece, update_of(piece)) for piece in owned[group.rank()]]

    def step(self, shards: Shards) -> None:
        """Update the matrices on every rank."""
        for piece, update in self._updates:
            weight = shards[piece.parameter]
            update(weight[piece.rows], _gradient(weight)[piece.rows])
        for owner, pieces in enumerate(self._owned):
            for piece in pieces:
                weight = shards[piece.parameter][piece.rows]
                dist.broadcast(weight, group=self._group, group_src=owner)


class ShardedOwners:
    """Every rank holds some rows of every matrix, with their momentum. Its owner orthogonalises it.

    A step has several rounds. In each, one all-to-all brings every owner some of its updates, and
    another returns the results. An owner gets at most the largest parameter's size in a round, so
    it needs no more scratch memory than a rank that steps every matrix.
    """

    def __init__(
        self,
        owned: Sequence[Sequence[Piece]],
        group: dist.ProcessGroup,
        muons: Mapping[nn.Parameter, Muon],
    ) -> None:
        self._group = group
        self._muons = muons
        most_elements = max(parameter.numel() for parameter in muons)
        batches = (_in_batches(pieces, most_elements) for pieces in owned)
        self._rounds = list(zip_longest(*batches, fillvalue=()))

    def step(self, shards: Shards) -> None:
        """Update this rank's rows of the matrices."""
        for parameter, muon in self._muons.items():
            muon.add_momentum(_gradient(shards[parameter]))
        for batches in self._rounds:
            self._step_round(batches, shards)

    def _step_round(self, batches: Sequence[Sequence[Piece]], shards: Shards) -> None:
        """Step one batch of pieces for each owner."""
        rank, ranks = self._group.rank(), range(self._group.size())
        pieces = list(chain.from_iterable(batches))
        sent = [sum(self._held_elements(piece, rank) for piece in batch) for batch in batches]
        # For each rank, what it holds of each of this rank's pieces.
        held = [[self._held_elements(piece, other) for piece in batches[rank]] for other in ranks]
        received = [sum(sizes) for sizes in held]

        grads = [
            _gradient(shards[piece.parameter])[self._held_rows(piece, rank)] for piece in pieces
        ]
        dtype = iteration_dtype(grads[0])
        updates = torch.cat([grad.flatten().to(dtype) for grad in grads])
        updates = self._exchanged(updates, sent, received)
        by_rank = [
            part.split(sizes)
            for part, sizes in zip(updates.split(received), held, strict=True)
            if sizes
        ]
        for piece, parts in zip(batches[rank], zip(*by_rank, strict=True), strict=True):
            _orthogonalise_in_place(piece, parts)
        updates = self._exchanged(updates, received, sent)

        results = updates.split([grad.numel() for grad in grads])
        for piece, result in zip(pieces, results, strict=True):
            weight = shards[piece.parameter][self._held_rows(piece, rank)]
            self._muons[piece.parameter].move(weight, result.view_as(weight))

    def _held_rows(self, piece: Piece, rank: int) -> slice:
        """Return the rows of a rank's shard that lie in the piece."""
        # FSDP rounds a shard's rows up, and leaves the last ranks with fewer or none.
        shard_rows = -(-len(piece.parameter) // self._group.size())
        top = rank * shard_rows
        start = max(piece.rows.start - top, 0)
        stop = min(piece.rows.stop - top, shard_rows)
        return slice(start, max(start, stop))

    def _held_elements(self, piece: Piece, rank: int) -> int:
        return piece._replace(rows=self._held_rows(piece, rank)).elements

    def _exchanged(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = values.new_empty(sum(received))
        dist.all_to_all_single(result, values, received, sent, self._group)
        return result


def _in_batches(pieces: Sequence[Piece], most_elements: int) -> list[list[Piece]]:
    """Return the pieces in order, in batches of at most this size."""
    batches: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        if piece.elements > room:
            batches.append([])
            room = most_elements
        batches[-1].append(piece)
        room -= piece.elements
    return batches


def _orthogonalise_in_place(piece: Piece, parts: Sequence[Tensor]) -> None:
    """Orthogonalise a piece's update, which lies in one flat part from each rank."""
    shape = (piece.stacked, -1, piece.parameter.shape[1])
    result = orthogonalised(torch.cat(list(parts)).view(shape)).flatten()
    for part, values in zip(parts, result.split([len(part) for part in parts]), strict=True):
        part.copy_(values)


def _gradient(weight: Tensor) -> Tensor:
    assert weight.grad is not None
    return weight.grad
