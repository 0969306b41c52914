"""Which few layers stand in for a stage's many.

In a run of like layers, the first and the last meet other neighbours than the rest. So a trace keeps those two and one
between them. A second trace has one more between them, and the difference is what each that was left out would add.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from autotune.schema.readings import LayerKind

KEPT_UNITS = 3


@dataclass(frozen=True)
class Deeper:
    repeats: dict[int, int]  # each layer that is added, and the kept one that it repeats
    times: int  # that the stage has those layers over again


@dataclass(frozen=True)
class Depths:
    kept: list[int]
    deeper: list[Deeper]


def depths_for(chunks: Sequence[range], kinds: Sequence[LayerKind]) -> Depths:
    """All the layers, if that is no more work."""
    everything = [number for chunk in chunks for number in chunk]
    left_out: set[int] = set()
    repeats_by_times: dict[int, dict[int, int]] = defaultdict(dict)
    for chunk in chunks:
        for _, like in groupby(chunk, lambda number: kinds[number]._replace(windowed=False)):
            run = list(like)
            unit = _period([kinds[number] for number in run])  # windows come in a pattern
            if (times := len(run) // unit - KEPT_UNITS) > 0:
                gap = run[2 * unit :][: times * unit]
                left_out |= {*gap}
                repeats_by_times[times] |= {number: number - unit for number in gap[:unit]}
    kept = [number for number in everything if number not in left_out]
    deeper = [Deeper(repeats, times) for times, repeats in repeats_by_times.items()]
    if len(kept) + sum(len(kept) + len(each.repeats) for each in deeper) >= len(everything):
        return Depths(everything, [])
    return Depths(kept, deeper)


def _period(kinds: Sequence[LayerKind]) -> int:
    return next(
        size for size in range(1, len(kinds) + 1) if kinds[size:] == kinds[: len(kinds) - size]
    )
