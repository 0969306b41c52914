"""The ledger logs one step on fake tensors.

It records the start of each segment, each storage that comes or goes, and each collective.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autotune.schema.readings import Collective

from ..internals.collectives import CollectiveCall, collective_call
from ..memory import Cause, StorageWatcher
from ..parallel.meshes import Meshes
from .collectives import described
from .fakes import on_fake_tensors
from .segments import Mark

Segment = tuple[int, Mark]
"""It is the number of a pass, and a mark within that pass."""


@dataclass(eq=False)
class Allocation:
    """This is the life of one storage, from which its category follows once the step is over."""

    made_at: Mark
    made_in_pass: int
    outlives_its_pass: bool = True
    outlives_the_step: bool = True
    known_category: str | None = None

    @property
    def category(self) -> str:
        """Return what the memory was for, as a key of a stage's traced memory."""
        phase, place = self.made_at
        if self.known_category:
            return self.known_category
        if self.outlives_the_step and phase == "build":
            return "weights"
        if self.outlives_the_step and phase in ("backward", "optimizer"):
            return "optimizer"
        if self.outlives_its_pass and phase == "backward":
            return "gradients"
        if place == "head":
            return "logits"
        return "activations" if phase == "forward" else "buffers"


class SizeChange(NamedTuple):
    """This entry says that a storage was allocated, resized or freed."""

    allocation: Allocation
    growth_bytes: int
    stream: int = 0
    """The number of the stream that was current. On a GPU, each has its own cache of memory."""


class NewPass(NamedTuple):
    """This entry starts a micro-batch, one call of a pipeline's stage, or the time after either."""


Entry = NewPass | Mark | SizeChange | Collective


class Ledger(StorageWatcher):
    """A ledger collects the entries of one step. Make it inside the fake mode."""

    def __init__(self, meshes: Meshes | None, *, on_gloo: bool) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self._meshes = meshes
        self._on_gloo = on_gloo
        self._live: dict[int, Allocation] = {}
        self._mark = Mark("build")
        self._pass = 0
        self._streams: dict[object, int] = {}

    def mark(self, mark: Mark, *, new_pass: bool = False) -> None:
        """Start a new segment, and with `new_pass` a new pass too."""
        if new_pass:
            self._pass += 1
            self.entries.append(NewPass())
        self._mark = mark
        self.entries.append(mark)

    def close(self) -> list[Entry]:
        """End the step and return its entries. What is freed from here on has outlived it."""
        entries = self.entries
        self.entries = []
        self._live = {}
        return entries

    def changed(self, key: int, growth_bytes: int, cause: Cause) -> None:
        """Log the change in a storage's size, and what it shows of the storage's life."""
        allocation = self._live.setdefault(key, Allocation(self._mark, self._pass))
        # FSDP switches between the CPU's stand-ins for streams just as it does on a GPU.
        stream = self._streams.setdefault(torch.cpu.current_stream(), len(self._streams))
        self.entries.append(SizeChange(allocation, growth_bytes, stream))
        if cause == "resized":
            allocation.known_category = "gathered"
        if cause == "freed":
            allocation.outlives_the_step = False
            allocation.outlives_its_pass = self._pass > allocation.made_in_pass
            del self._live[key]

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run one operator on fake tensors, and log it if it is a collective."""
        result = on_fake_tensors(func, args, kwargs)
        call = collective_call(func, args)
        if call is not None:
            self._log_collective(call, result)
        return result

    def _log_collective(self, call: CollectiveCall, result: object) -> None:
        collective = described(call, result, self._meshes)
        if collective is None:
            return
        self.entries.append(collective)
        if call.kind == "send":
            self.categorise(call.inputs, "buffers")
        elif call.kind == "all_gather":
            self.categorise(call.outputs, "gathered")
        elif call.kind == "reduce_scatter" and call.outputs and self._on_gloo:
            # Gloo sums a copy of the whole input.
            copy = Allocation(self._mark, self._pass, known_category="buffers")
            self.entries.append(SizeChange(copy, collective.size_bytes))
            self.entries.append(SizeChange(copy, -collective.size_bytes))

    def categorise(self, tensors: list[Tensor], category: str) -> None:
        """State what these live tensors are for."""
        for tensor in tensors:
            allocation = self._live.get(id(tensor.untyped_storage()))
            if allocation is not None:
                allocation.known_category = category


def peaks_of(entries: list[Entry], repeats: Mapping[int, int]) -> dict[Segment, Counter[str]]:
    """Return the bytes of each category at each segment's peak.

    A layer that repeats another shares its segments. The optimizer's state is made during the first
    step, and is counted from the start, as it is there in every later step.
    """
    changes = [entry for entry in entries if isinstance(entry, SizeChange)]
    state_bytes = sum(
        change.growth_bytes for change in changes if change.allocation.category == "optimizer"
    )
    peaks: dict[Segment, Counter[str]] = {}
    live_bytes = Counter[str]()
    pass_number = 0
    segment = (pass_number, Mark("build"))
    for entry in entries:
        match entry:
            case NewPass():
                pass_number += 1
                live_bytes["optimizer"] = state_bytes
                continue
            case Mark(phase, place):
                if isinstance(place, int):
                    place = repeats.get(place, place)
                segment = (pass_number, Mark(phase, place))
            case SizeChange(allocation, growth_bytes) if allocation.category != "optimizer":
                live_bytes[allocation.category] += growth_bytes
        if segment not in peaks or live_bytes.total() > peaks[segment].total():
            peaks[segment] = live_bytes.copy()
    return peaks
