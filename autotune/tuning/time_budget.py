"""`search.time_s`: what still fits in the time, with room kept for the finals."""

import math
import statistics
import time
from collections.abc import Sequence

from autotune.schema.outcome import Trial
from autotune.schema.request import Request
from autotune.schema.result import figures_of

SLACK = 1.2  # on the expected time of what is still to come


class TimeBudget:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._end_s = time.monotonic() + (request.search.time_s or math.inf)

    @property
    def left_s(self) -> float:
        return self._end_s - time.monotonic()

    def has_room_for_trial(
        self,
        step_time_s: float,
        trials: Sequence[Trial],
        finalists: Sequence[Trial],
        *,
        after_s: float = 0,
    ) -> bool:
        """The first trial always runs. `after_s` is what must be done before it."""
        if not finalists:
            return not trials or self.left_s > 0
        search = self._request.search
        in_finals = [figures_of(trial).step_time_s for trial in finalists]
        in_finals += [min(step_time_s, *in_finals)] * (
            len(finalists) < search.finalists + bool(self._request.baseline)
        )
        return (
            SLACK * (after_s + self._duration_s([step_time_s, *in_finals * search.repeats], trials))
            <= self.left_s
        )

    def has_room_for_proxy(
        self, trials: Sequence[Trial], *, then_in_full: bool, after_s: float = 0
    ) -> bool:
        """The finals follow it, either as slices or as full trials."""
        proxies = [
            trial for trial in trials if trial.outcome.trainer != "full" and trial.outcome.figures
        ]
        if not proxies:
            return not trials or self.left_s > 0
        search, one_s = self._request.search, statistics.median(map(_wall_s, proxies))
        finals_s = (
            search.finalists * search.repeats * one_s * (self._request.trainer.kind != "trace")
        )
        if then_in_full:
            fastest_s = sorted(figures_of(trial).step_time_s for trial in proxies)[
                : search.finalists
            ]
            finals_s = self._duration_s(fastest_s * (1 + search.repeats), trials)
        return SLACK * (after_s + one_s + finals_s) <= self.left_s

    def has_room_for_round(self, finalists: Sequence[Trial], trials: Sequence[Trial]) -> bool:
        if any(trial.outcome.trainer != "full" for trial in finalists):
            return sum(map(_wall_s, finalists)) <= self.left_s
        return (
            self._duration_s([figures_of(trial).step_time_s for trial in finalists], trials)
            <= self.left_s
        )

    def has_room_in_full(self, step_time_s: float, trials: Sequence[Trial]) -> bool:
        return self._duration_s([step_time_s], trials) <= self.left_s

    def _duration_s(self, step_times_s: Sequence[float], trials: Sequence[Trial]) -> float:
        """Beside its steps, a run builds its model and is slow to warm up."""
        steps = self._request.trainer.steps
        in_full = (
            trial
            for trial in trials
            if trial.outcome.status == "ok" and trial.outcome.trainer == "full"
        )
        overheads_s = [
            max(0, _wall_s(trial) - steps * figures_of(trial).step_time_s) for trial in in_full
        ]
        return sum(
            statistics.median_low(overheads_s or [0]) + steps * step_time_s
            for step_time_s in step_times_s
        )


def _wall_s(trial: Trial) -> float:
    return trial.finished_at_s - trial.started_at_s
