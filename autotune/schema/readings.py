"""What a trace or a slice reports. `priors/projection.py` turns them into figures of the whole job."""

from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from autotune.schema.units import GIB

CollectiveKind = Literal[
    "all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast", "send"
]
Purpose = Literal["tp", "cp", "ep", "pp", "dp"]


@dataclass(frozen=True, kw_only=True)
class Collective:
    """So many calls alike."""

    purpose: Purpose
    kind: CollectiveKind
    size_bytes: int  # of the whole tensor, and not of a rank's part. For an all-to-all, of what a rank exchanges
    ranks: int
    stride: int  # between them
    calls: float = 1


@dataclass(frozen=True, kw_only=True)
class StageTrace:
    """The first rank of a pipeline stage, for one step at full depth."""

    stage: int
    memory_bytes: dict[str, int]  # live tensors at the peak, by category
    collectives: tuple[Collective, ...]

    @property
    def peak_bytes(self) -> int:
        return sum(self.memory_bytes.values())


@dataclass(frozen=True, kw_only=True)
class Trace:
    stages: tuple[StageTrace, ...]  # no other holds more

    @property
    def fullest(self) -> StageTrace:
        return max(self.stages, key=lambda stage: stage.peak_bytes)

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {
                "stage": stage.stage,
                "memory_gib": {
                    name: size_bytes / GIB for name, size_bytes in stage.memory_bytes.items()
                },
                "collectives": [asdict(collective) for collective in stage.collectives],
            }
            for stage in self.stages
        ]


class LayerKind(NamedTuple):
    """Layers of one kind cost the same."""

    sparse: bool
    windowed: bool
    quantised: bool
    recomputed: bool


@dataclass(frozen=True, kw_only=True)
class Cost:
    time_s: float  # on the device, without the network
    collectives: tuple[Collective, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Part:
    """The embedding, the head, or one layer."""

    passes: tuple[Cost, ...]  # forward and backward, of each micro-batch that ran
    trained: int  # this rank's parameters


@dataclass(frozen=True, kw_only=True)
class Slice:
    """Times are medians over the steps."""

    embedding: Part
    layers: dict[LayerKind, Part]
    head: Part
    optimizer: Cost
    trained: int  # in all that ran
    stepped_share: float  # of those, if ZeRO-1 deals them out
    stepped_share_at_depth: float  # on the busiest rank
    step_times_s: tuple[float, ...]
    allocated_bytes: int  # at the peak
