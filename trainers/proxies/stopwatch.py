"""The stopwatch times a step's segments on the device, without making the device wait."""

import time
from collections import defaultdict
from itertools import pairwise
from typing import Generic, TypeVar

import torch

from .segments import Mark, Place

Lap = tuple[int, Place]
"""A lap is a micro-batch's number and a part of the model, in forward and backward together."""

OPTIMIZER: Lap = (-1, None)
Note = TypeVar("Note")


class Laps(Generic[Note]):
    """This collects one step's notes, each under the lap that it was taken in."""

    def __init__(self) -> None:
        self.notes: list[tuple[Lap, Note]] = []
        self._lap = OPTIMIZER

    def mark(self, mark: Mark) -> None:
        """Move on to the lap that the mark's segment belongs to."""
        if mark.phase == "optimizer":
            self._lap = OPTIMIZER
            return
        micro_batch, _ = self._lap
        if mark == ("forward", "embedding"):
            if self._lap == OPTIMIZER:  # a new step, or a new attempt at one that overflowed
                self.notes = []
            micro_batch += 1
        self._lap = (micro_batch, mark.place)

    def note(self, note: Note) -> None:
        """Add a note to the current lap."""
        self.notes.append((self._lap, note))


class Stopwatch:
    """A stopwatch times laps by CUDA events on a GPU, and by the clock on a CPU."""

    def __init__(self, device: torch.device) -> None:
        # Backward's hooks may run while another stream is the current one.
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._laps = Laps[float | torch.cuda.Event]()

    def mark(self, mark: Mark) -> None:
        """Note the time at which a segment begins."""
        self._laps.mark(mark)
        self._laps.note(self._now())

    def stop(self) -> dict[Lap, float]:
        """Return the seconds of each lap of the step that has just ended."""
        end = self._now()
        self._laps.note(end)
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
