"""A step's segments, timed on the device without making it wait."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Generic, TypeVar

import torch

from .segments import Mark, Place

Lap = tuple[int, Place]
"""The number of a micro-batch, and a part of the model: forward and backward. The optimizer's is OPTIMIZER."""

OPTIMIZER: Lap = (-1, None)
Note = TypeVar("Note")


class Laps(Generic[Note]):
    """Notes, each under the lap that it was taken in."""

    def __init__(self) -> None:
        self.notes: list[tuple[Lap, Note]] = []
        self._lap = OPTIMIZER

    def mark(self, mark: Mark) -> None:
        begins = mark == ("forward", "embedding")
        if begins and self._lap == OPTIMIZER:  # a new step, or a new attempt at one that overflowed
            self.notes = []
        self._lap = OPTIMIZER if mark.phase == "optimizer" else (self._lap[0] + begins, mark.place)

    def note(self, note: Note) -> None:
        self.notes.append((self._lap, note))


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        # Backward's hooks may run while another stream is the current one.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._laps = Laps[float | torch.cuda.Event]()

    def mark(self, mark: Mark) -> None:
        self._laps.mark(mark)
        self._laps.note(self._now())

    def stop(self) -> dict[Lap, float]:
        """The seconds of each lap of the step that has just ended."""
        self._laps.note(end := self._now())
        if not isinstance(end, float):
            end.synchronize()
        times_s: dict[Lap, float] = defaultdict(float)
        for (lap, start), (_, stop) in pairwise(self._laps.notes):
            times_s[lap] += _seconds(start, stop)
        return times_s

    def _now(self) -> float | torch.cuda.Event:
        if self._stream is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event


def _seconds(start: float | torch.cuda.Event, stop: float | torch.cuda.Event) -> float:
    if isinstance(start, float) and isinstance(stop, float):
        return stop - start
    assert isinstance(start, torch.cuda.Event) and isinstance(stop, torch.cuda.Event)
    return float(start.elapsed_time(stop)) / 1000
