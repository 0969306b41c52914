"""Traces and slices are proxy runs, whose results the prior projects onto the whole job."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from autotune.schema.units import GIB

CollectiveKind = Literal[
    "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "send"
]
Purpose = Literal["tp", "cp", "ep", "pp", "dp"]
"""The kind of parallelism that a collective serves."""
WORKSPACES = "workspaces"
"""The one category of a traced stage's memory that is predicted, since a fake GPU has none."""


@dataclass(frozen=True, kw_only=True)
class Collective:
    """A collective stands for one or more equal calls of a communication operation."""

    purpose: Purpose
    kind: CollectiveKind
    size_bytes: int
    """The size of the whole tensor, or for an all-to-all the size of what one rank exchanges."""
    ranks: int
    """The number of ranks in the process group."""
    stride: int
    """The distance between consecutive ranks of the group."""
    calls: float = 1

    def to_json(self) -> dict[str, Any]:
        """Return one item of a traced stage's `collectives` list."""
        return {
            "purpose": self.purpose,
            "kind": self.kind,
            "size_bytes": self.size_bytes,
            "ranks": self.ranks,
            "stride": self.stride,
            "calls": self.calls,
        }


@dataclass(frozen=True, kw_only=True)
class Reserve:
    """This is what torch's caching allocator holds on a GPU beyond the peak of the live tensors."""

    most_bytes: int
    """What it holds if there is memory to spare."""
    least_bytes: int
    """What it holds even when memory is so short that it keeps emptying its cache."""


@dataclass(frozen=True, kw_only=True)
class StageTrace:
    """This is what the first rank of a pipeline stage holds and sends in one step at full depth."""

    stage: int
    memory_bytes: dict[str, int]
    """The live tensors at the peak, by category."""
    collectives: tuple[Collective, ...]
    reserve: Reserve | None = None
    """It comes from a replay of the step's allocations, and is None if there was no replay."""

    @property
    def peak_bytes(self) -> int:
        """Return the size of all the live tensors at the peak."""
        return sum(self.memory_bytes.values())

    def to_json(self) -> dict[str, Any]:
        """Return one item of an entry's `trace` list."""
        return {
            "stage": self.stage,
            "memory_gib": {name: size / GIB for name, size in self.memory_bytes.items()},
            "collectives": [collective.to_json() for collective in self.collectives],
        }


@dataclass(frozen=True, kw_only=True)
class Trace:
    """A trace runs a step on fake tensors, which shows its memory and collectives but no time."""

    stages: tuple[StageTrace, ...]
    """The stages that were traced. No other stage holds more memory than these."""

    @property
    def fullest(self) -> StageTrace:
        """Return the stage with the highest peak."""
        return max(self.stages, key=lambda stage: stage.peak_bytes)

    def to_json(self) -> list[dict[str, Any]]:
        """Return the `trace` list of an entry."""
        return [stage.to_json() for stage in self.stages]


class LayerKind(NamedTuple):
    """Layers of one kind cost the same."""

    sparse: bool
    windowed: bool
    quantised: bool
    recomputed: bool
    variant: int = 0
    """It tells apart transformers' layers that differ in any other way, as a hybrid's do."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    """This is the measured time of one piece of a slice, and the communication that it needs."""

    time_s: float
    """The time on the device, without the network."""
    collectives: tuple[Collective, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Part:
    """A part of a slice is its embedding, its head or one of its layers."""

    passes: tuple[Cost, ...]
    """The cost of forward and backward together, for each micro-batch that ran."""
    trained: int
    """The number of the part's parameters that this rank trains."""


@dataclass(frozen=True, kw_only=True)
class Slice:
    """A slice times one rank's share of a few layers, with the embedding and the head.

    Its times are medians over the steps.
    """

    embedding: Part
    layers: dict[LayerKind, Part]
    head: Part
    optimizer: Cost
    trained: int
    """The number of parameters that this rank trains, in all the parts that ran."""
    stepped_share: float
    """The share of those that this rank's optimizer updates, if ZeRO-1 shards them."""
    stepped_share_at_depth: float
    """The same share for the busiest rank of the whole model."""
    step_times_s: tuple[float, ...]
    allocated_bytes: int
    """The allocated memory at the peak."""
