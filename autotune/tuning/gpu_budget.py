"""The GPU budget keeps a sweep within `search.gpu_hours`, over all the commands that resume it."""

import math
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from autotune.schema.outcome import Outcome
from autotune.schema.request import Request
from autotune.search.study import Study
from autotune.storage.lost_time import lost_device_s, record_lost_time
from autotune.tuning.time_budget import Budget

CLOCK_TOLERANCE = 1.02  # A run's device time and its deadline are read from different clocks.


class _Begun(NamedTuple):
    at_s: float
    timeout_s: float


class GpuBudget(Budget):
    """Its seconds are those for which one run could hold its devices."""

    setting = "search.gpu_hours"

    def __init__(
        self, request: Request, folder: Path, study: Study, run_devices: Callable[[], int]
    ) -> None:
        """`run_devices` returns how many GPUs one run holds."""
        super().__init__(request)
        self._folder = folder
        self._study = study
        self._run_devices = run_devices
        self._running: dict[int, _Begun] = {}

    @property
    def spent_device_s(self) -> float:
        """The device-seconds of all the runs that have ended. A trace holds no GPU."""
        outcomes = [
            outcome for outcome in stored_outcomes(self._study) if outcome.trainer != "trace"
        ]
        return sum(outcome.device_s or 0 for outcome in outcomes) + lost_device_s(self._folder)

    def device_s_left(self) -> float:
        """Return the device-seconds that no ended run has spent."""
        gpu_hours = self._request.search.gpu_hours
        return gpu_hours * 3600 - self.spent_device_s if gpu_hours else math.inf

    @property
    def left_s(self) -> float:
        if not self._request.search.gpu_hours or not self._run_devices():
            return math.inf
        return self.device_s_left() / self._run_devices()

    def has_room_beside_the_running(self, timeout_s: float) -> bool:
        """Return whether the budget holds even if this run and all others reach their deadlines.

        A run that is alone needs no such room, since its deadline is cut to what is left.
        """
        timeouts_s = [timeout_s, *(run.timeout_s for run in self._running.values())]
        limit_s = self._request.launcher.time_limit_s or math.inf
        promised_s = sum(min(run_s, limit_s) for run_s in timeouts_s)
        return not self._running or promised_s <= self.left_s

    def is_used_up_by(self, outcome: Outcome) -> bool:
        """Return whether a run that has just ended took all that was left."""
        return CLOCK_TOLERANCE * (outcome.device_s or 0) >= self.device_s_left()

    def begin(self, number: int, timeout_s: float) -> None:
        """Keep room for a run that has been submitted."""
        self._running[number] = _Begun(time.monotonic(), timeout_s)

    def end(self, number: int) -> None:
        """Free the room that was kept for a run."""
        self._running.pop(number, None)

    def count_dropped(self, device_s: float) -> None:
        """Count the time of a run whose outcome is not stored."""
        record_lost_time(self._folder, f"run-{uuid.uuid4().hex[:12]}", device_s)

    def count_interrupted(self) -> None:
        """Count the time of the runs that have not ended, which began as they were submitted."""
        while self._running:
            _, run = self._running.popitem()
            self.count_dropped(self._run_devices() * (time.monotonic() - run.at_s))


def stored_outcomes(study: Study) -> list[Outcome]:
    """Return the outcome of every trial, memory probe and confirmation run."""
    runs = [trial.outcome for trial in (*study.attempts, *study.probes)]
    return runs + [repeat.outcome for repeat in study.repeats]
