"""This module turns a shallow trace into the requests that the whole stage makes of its allocator.

A traced layer that stands for many has its segments repeated. Outside the layers, as when the
weights are built, each kind of storage is made as much more often as a deeper trace shows.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby
from typing import NamedTuple

from .depth import Deeper
from .ledger import Entry, NewPass, SizeChange
from .reserve import Request
from .segments import Mark, Place

Phase = tuple[int, str]
"""It is the number of a pass, and a phase within that pass."""


@dataclass(eq=False)
class Storage:
    """This is one traced storage, for as long as it has one size."""

    size_bytes: int
    stream: Hashable
    made_in: Phase
    place: Place
    freed_in: Phase | None = None
    is_handed_on: bool = False
    """Another part of the model frees it, as the next layer does with a layer's output."""

    @property
    def kind(self) -> Hashable:
        """Return what it shares with its counterparts in other layers."""
        return self.size_bytes, self.made_in, self.freed_in, self.is_handed_on


class Change(NamedTuple):
    """A storage is made or freed, in a segment of this place."""

    storage: Storage
    is_made: bool
    place: Place


def changes_of(entries: Sequence[Entry]) -> list[Change]:
    """Return a ledger's changes of size as storages that are made and freed."""
    changes = []
    # A pipeline's later micro-batches repeat the entries of one, so several may be alive at once.
    alive: dict[object, deque[Storage]] = defaultdict(deque)
    pass_number, mark = 0, Mark("build")
    for entry in entries:
        match entry:
            case NewPass():
                pass_number += 1
            case Mark():
                mark = entry
            case SizeChange(allocation, growth_bytes, stream) if growth_bytes > 0:
                storage = Storage(growth_bytes, stream, (pass_number, mark.phase), mark.place)
                alive[allocation].append(storage)
                changes.append(Change(storage, True, mark.place))
            case SizeChange(allocation, growth_bytes):
                while growth_bytes < 0 and alive[allocation]:
                    storage = alive[allocation].popleft()
                    storage.freed_in = (pass_number, mark.phase)
                    storage.is_handed_on = mark.place != storage.place
                    growth_bytes += storage.size_bytes
                    changes.append(Change(storage, False, mark.place))
    return changes


class WholeStage:
    """This makes the requests of a stage with all its layers, step after step."""

    def __init__(
        self, base: Sequence[Change], deeper: Sequence[Sequence[Change]], depths: Sequence[Deeper]
    ) -> None:
        self._changes = list(_with_layers_repeated(base, depths))
        self._copies = _copies_outside_layers(base, list(zip(deeper, depths, strict=True)))
        self._numbers = count()

    def __len__(self) -> int:
        """Return about how many requests a step makes."""
        return len(self._changes)

    def requests(self, steps: int) -> list[Request]:
        """Return the requests of the build and of so many steps."""
        later = [change for change in self._changes if _recurs(change.storage)]
        requests = list(self._step(self._changes))
        return requests + list(self._step(later)) * (steps - 1)

    def _step(self, changes: Sequence[Change]) -> Iterator[Request]:
        # The blocks that are alive, each with the traced storage that it is a copy of.
        alive: dict[Hashable, list[tuple[Storage, int]]] = defaultdict(list)
        frees_to_come = Counter(change.storage.kind for change in changes if not change.is_made)
        for storage, is_made, _ in changes:
            blocks = alive[storage.kind]
            copies = self._copies.get(storage, 1)
            if is_made:
                for _ in range(copies):
                    blocks.append((storage, next(self._numbers)))
                    yield Request(blocks[-1][1], storage.size_bytes, storage.stream)
                continue
            frees_to_come[storage.kind] -= 1
            if not frees_to_come[storage.kind]:
                # The copies of what is freed outside the layers, such as gradients, go here too.
                copies = len(blocks)
            for _ in range(min(copies, len(blocks))):
                _, number = blocks.pop(_index_to_free(blocks, storage))
                yield Request(number)


def _recurs(storage: Storage) -> bool:
    """Return whether every step makes it, unlike the weights and the optimizer's state."""
    return storage.freed_in is not None and storage.made_in[1] != "build"


def _index_to_free(blocks: list[tuple[Storage, int]], storage: Storage) -> int:
    """Return which of the blocks of its kind goes when the traced storage did."""
    if storage.is_handed_on:
        # Within a phase the oldest goes first, but backward undoes forward from its end.
        return 0 if storage.made_in == storage.freed_in else -1
    own = (index for index in reversed(range(len(blocks))) if blocks[index][0] is storage)
    return next(own, -1)


def _with_layers_repeated(changes: Sequence[Change], deeper: Sequence[Deeper]) -> Iterator[Change]:
    more_times: dict[Place, int] = {}
    for more in deeper:
        more_times |= dict.fromkeys(more.repeats.values(), more.times)
    for times, run in groupby(changes, lambda change: more_times.get(change.place, 0)):
        yield from list(run) * (1 + times)


def _copies_outside_layers(
    base: Sequence[Change], deeper: Sequence[tuple[Sequence[Change], Deeper]]
) -> dict[Storage, int]:
    """Return how many storages of the whole stage each one stands for, if it is in no layer."""
    in_base = _most_outside_layers(base)
    in_whole = in_base.copy()
    for changes, more in deeper:
        for kind, added in (_most_outside_layers(changes) - in_base).items():
            in_whole[kind] += more.times * added

    copies = {}
    made = Counter[Hashable]()
    for storage, is_made, place in base:
        if is_made and not isinstance(place, int):
            kind = storage.kind
            # The storages of a kind share the copies as evenly as they can.
            copies[storage] = (in_whole[kind] + made[kind] % in_base[kind]) // in_base[kind]
            made[kind] += 1
    return copies


def _most_outside_layers(changes: Sequence[Change]) -> Counter[Hashable]:
    """Return how many of each kind are alive at once, of the storages that no layer makes."""
    alive: dict[Hashable, set[Storage]] = defaultdict(set)
    most = Counter[Hashable]()
    for storage, is_made, place in changes:
        if not is_made:
            alive[storage.kind].discard(storage)
        elif not isinstance(place, int):
            alive[storage.kind].add(storage)
            most[storage.kind] = max(most[storage.kind], len(alive[storage.kind]))
    return most
