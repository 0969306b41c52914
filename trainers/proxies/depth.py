"""This module picks the few layers that stand in for a stage's many.

In a run of identical layers, the first and the last meet other neighbours than the rest. So a trace
keeps those two and one between them. A second trace has one more between them, and the difference
is what each layer that was left out would add.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from autotune.schema.readings import LayerKind

KEPT_UNITS = 3  # a unit is one layer, or one period of a pattern of windowed and full layers


@dataclass(frozen=True)
class Deeper:
    """This describes one more trace, which adds some layers to the kept ones."""

    repeats: dict[int, int]
    """Each added layer, and the kept layer that it repeats."""
    times: int
    """How many copies of the added layers the real stage has beyond the kept ones."""


@dataclass(frozen=True)
class Depths:
    """These are the layers of a stage's base trace, and the deeper traces that extend it."""

    kept: list[int]
    deeper: list[Deeper]


def depths_for(chunks: Sequence[range], kinds: Sequence[LayerKind]) -> Depths:
    """Return the traces to run for a stage. One trace has all layers if that is no more work."""
    left_out: set[int] = set()
    repeats_by_times: dict[int, dict[int, int]] = defaultdict(dict)
    for run in _runs_of_similar_layers(chunks, kinds):
        unit = _period([kinds[number] for number in run])
        times = len(run) // unit - KEPT_UNITS
        if times > 0:
            skipped = run[2 * unit : (2 + times) * unit]
            left_out.update(skipped)
            repeats_by_times[times] |= {number: number - unit for number in skipped[:unit]}

    all_layers = [number for chunk in chunks for number in chunk]
    kept = [number for number in all_layers if number not in left_out]
    deeper = [Deeper(repeats, times) for times, repeats in repeats_by_times.items()]
    traced_layers = len(kept) + sum(len(kept) + len(trace.repeats) for trace in deeper)
    if traced_layers >= len(all_layers):
        return Depths(all_layers, [])
    return Depths(kept, deeper)


def _runs_of_similar_layers(
    chunks: Sequence[range], kinds: Sequence[LayerKind]
) -> Iterator[list[int]]:
    """Yield each chunk's runs of consecutive layers that may repeat a pattern."""

    def likeness(number: int) -> LayerKind:
        return kinds[number]._replace(windowed=False, variant=0)

    for chunk in chunks:
        for _, run in groupby(chunk, likeness):
            yield list(run)


def _period(kinds: Sequence[LayerKind]) -> int:
    """Return the length of the shortest pattern that the layers repeat."""
    count = len(kinds)
    return next(size for size in range(1, count + 1) if kinds[size:] == kinds[: count - size])
