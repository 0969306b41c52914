"""A log of one step on fake tensors: each segment, each storage that comes or goes, and each collective."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from autotune.schema.readings import Collective

from ..internals import collective_call
from ..memory import Cause, StorageWatcher
from ..parallel.meshes import Meshes
from .collectives import described
from .fakes import on_fake_tensors
from .segments import Mark

Segment = tuple[int, Mark]
"""The number of a pass, and a mark within it."""


@dataclass(eq=False)
class Held:
    """A storage. What it is for shows only in time."""

    born: Mark
    born_in_pass: int
    outlives_its_pass: bool = True
    outlives_the_step: bool = True
    use: str | None = None

    @property
    def category(self) -> str:
        phase, place = self.born
        if self.use:
            return self.use
        if self.outlives_the_step and phase in ("build", "backward", "optimizer"):
            return "weights" if phase == "build" else "optimizer"
        if phase == "backward" and self.outlives_its_pass:
            return "gradients"
        return "logits" if place == "head" else "activations" if phase == "forward" else "buffers"


class Change(NamedTuple):
    of: Held
    growth_bytes: int


class NewPass(NamedTuple):
    """A micro-batch, one call of a pipeline's stage, or the time after either."""


Entry = NewPass | Mark | Change | Collective


class Ledger(StorageWatcher):
    """Make it inside the fake mode."""

    def __init__(self, meshes: Meshes, *, on_gloo: bool) -> None:
        super().__init__()
        self._on_gloo = on_gloo
        self.entries: list[Entry] = []
        self._meshes, self._held = meshes, dict[int, Held]()
        self._mark, self._pass = Mark("build"), 0

    def mark(self, mark: Mark, *, new_pass: bool = False) -> None:
        self._mark, self._pass = mark, self._pass + new_pass
        self.entries += [*[NewPass()] * new_pass, mark]

    def close(self) -> list[Entry]:
        """The step is over, so what is freed from now on has outlived it."""
        entries, self.entries, self._held = self.entries, [], {}
        return entries

    def changed(self, key: int, growth_bytes: int, cause: Cause) -> None:
        held = self._held.setdefault(key, Held(self._mark, self._pass))
        self.entries.append(Change(held, growth_bytes))
        if cause == "resized":
            held.use = "gathered"
        if cause == "freed":
            held.outlives_the_step, held.outlives_its_pass = False, self._pass > held.born_in_pass
            del self._held[key]

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        result = on_fake_tensors(func, args, kwargs)
        if (call := collective_call(func, args)) and (
            collective := described(call, result, self._meshes)
        ):
            self.entries.append(collective)
            used = {"send": (call.inputs, "buffers"), "all_gather": (call.outputs, "gathered")}
            tensors, use = used.get(call.kind, ([], None))
            for held in filter(
                None, (self._held.get(id(each.untyped_storage())) for each in tensors)
            ):
                held.use = use
            if (
                self._on_gloo and call.kind == "reduce_scatter" and call.outputs
            ):  # it sums a copy of the whole
                copy = Held(self._mark, self._pass, use="buffers")
                self.entries += [
                    Change(copy, collective.size_bytes),
                    Change(copy, -collective.size_bytes),
                ]
        return result


def peaks_of(entries: list[Entry], repeats: Mapping[int, int]) -> dict[Segment, Counter[str]]:
    """Each segment's fullest moment, by category. A layer that repeats another shares its segments.

    The optimizer's state is made during the first step, and is there from the start of every later one.
    """
    changes = [each for each in entries if isinstance(each, Change)]
    state_bytes = sum(growth for held, growth in changes if held.category == "optimizer")
    peaks: dict[Segment, Counter[str]] = {}
    live, number, segment = Counter[str](), 0, (0, Mark("build"))
    for entry in entries:
        match entry:
            case NewPass():
                number += 1
                live["optimizer"] = state_bytes
                continue
            case Mark(phase, place):
                segment = (
                    number,
                    Mark(phase, repeats.get(place, place) if isinstance(place, int) else place),
                )
            case Change(held, growth_bytes) if held.category != "optimizer":
                live[held.category] += growth_bytes
        if segment not in peaks or live.total() > peaks[segment].total():
            peaks[segment] = live.copy()
    return peaks
