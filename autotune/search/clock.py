"""`search.time_s`: what still fits in the time, with room kept for the finals."""

import math
import statistics
import time
from collections.abc import Sequence

from autotune.schema.outcome import Trial
from autotune.schema.request import Request
from autotune.schema.result import figures_of

SLACK = 1.2  # on the expected time of what is still to come


class Clock:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._end_s = time.monotonic() + (request.search.time_s or math.inf)

    @property
    def left_s(self) -> float:
        return self._end_s - time.monotonic()

    def has_room_for_trial(
        self, step_time_s: float, trials: Sequence[Trial], finalists: Sequence[Trial], *, after_s: float = 0
    ) -> bool:
        """The first trial always runs. `after_s` is what must be done before it."""
        if not finalists:
            return not trials or self.left_s > 0
        search = self._request.search
        in_finals = [figures_of(trial).step_time_s for trial in finalists]
        in_finals += [min(step_time_s, *in_finals)] * (len(finalists) < search.finalists + bool(self._request.baseline))
        return SLACK * (after_s + self._duration_s([step_time_s, *in_finals * search.repeats], trials)) <= self.left_s

    def has_room_for_round(self, finalists: Sequence[Trial], trials: Sequence[Trial]) -> bool:
        return self._duration_s([figures_of(trial).step_time_s for trial in finalists], trials) <= self.left_s

    def _duration_s(self, step_times_s: Sequence[float], trials: Sequence[Trial]) -> float:
        """Beside its steps, a run builds its model and is slow to warm up."""
        steps = self._request.trainer.steps
        overhead_s = statistics.median_low(
            max(0, trial.finished_at_s - trial.started_at_s - steps * figures_of(trial).step_time_s)
            for trial in trials
            if trial.outcome.status == "ok"
        )
        return sum(overhead_s + steps * step_time_s for step_time_s in step_times_s)
