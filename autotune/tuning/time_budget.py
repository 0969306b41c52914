"""A budget says what still fits in it, beside the confirmation runs."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from autotune.schema.request import Request
from autotune.schema.result import figures_of
from autotune.schema.trial import Trial
from autotune.tuning.trial_cost import measured_proxy_s, measured_startup_s, wall_s

SLACK = 1.2  # a factor on the expected time of what is still to come


def max_finalists(request: Request) -> int:
    """Return the most finalists that there can be, with the user's baseline."""
    if request.baseline:
        return request.search.finalists + 1
    return request.search.finalists


def repeats_per_finalist(request: Request) -> int:
    """Return how often a finalist runs again. A time that is only predicted would not change."""
    return request.search.repeats if request.trainer.capabilities.times_steps else 0


class Budget(ABC):
    """A budget has seconds left for runs, which are expected to go as the trials so far did."""

    setting: ClassVar[str]
    """The key that sets it."""

    def __init__(self, request: Request) -> None:
        self._request = request

    @property
    @abstractmethod
    def left_s(self) -> float:
        """The seconds that are left, which are infinite if the budget is not set."""

    def has_time_for_trial(
        self,
        step_time_s: float,
        trials: Sequence[Trial],
        finalists: Sequence[Trial],
        *,
        after_s: float = 0,
    ) -> bool:
        """Return whether a full trial fits, `after_s` from now, and then the confirmation runs."""
        if not finalists:
            return self._has_time_without_an_answer(trials)
        finalist_steps_s = [figures_of(trial).step_time_s for trial in finalists]
        if len(finalists) < max_finalists(self._request):  # the new trial may join them
            finalist_steps_s.append(min(step_time_s, *finalist_steps_s))
        steps_s = [step_time_s, *finalist_steps_s * self._request.search.repeats]
        return SLACK * (after_s + self._full_runs_s(steps_s, trials)) <= self.left_s

    def has_time_for_proxy(
        self, trials: Sequence[Trial], *, then_in_full: bool, after_s: float = 0
    ) -> bool:
        """Return whether a proxy fits, `after_s` from now, and then all that the finalists get.

        With `then_in_full` each finalist gets a full trial, and its repeats are full runs too.
        """
        proxy_s = measured_proxy_s(trials)
        if proxy_s is None:
            return self._has_time_without_an_answer(trials)
        search = self._request.search
        if then_in_full:
            outcomes = [trial.outcome for trial in trials if not trial.outcome.is_full]
            steps_s = sorted(outcome.figures.step_time_s for outcome in outcomes if outcome.figures)
            finalist_steps_s = steps_s[: search.finalists]
            finalists_s = self._full_runs_s(finalist_steps_s * (1 + search.repeats), trials)
        else:
            finalists_s = search.finalists * repeats_per_finalist(self._request) * proxy_s
        return SLACK * (after_s + proxy_s + finalists_s) <= self.left_s

    def has_time_for_round(self, finalists: Sequence[Trial], trials: Sequence[Trial]) -> bool:
        """Return whether one more run of each of these finalists fits."""
        if not all(trial.outcome.is_full for trial in finalists):
            return sum(map(wall_s, finalists)) <= self.left_s
        steps_s = [figures_of(trial).step_time_s for trial in finalists]
        return self._full_runs_s(steps_s, trials) <= self.left_s

    def has_time_for_promotion(self, step_time_s: float, trials: Sequence[Trial]) -> bool:
        """Return whether one full trial fits, with no time kept for anything after it."""
        return self._full_runs_s([step_time_s], trials) <= self.left_s

    def _has_time_without_an_answer(self, trials: Sequence[Trial]) -> bool:
        """The first trial always runs. Until one has figures, there is nothing to keep time for."""
        return not trials or self.left_s > 0

    def _full_runs_s(self, step_times_s: Sequence[float], trials: Sequence[Trial]) -> float:
        """Return the expected seconds of full runs with these step times, one after another."""
        steps = self._request.trainer.steps
        startup_s = measured_startup_s(self._request, trials) or 0
        return sum(startup_s + steps * step_time_s for step_time_s in step_times_s)


class TimeBudget(Budget):
    """The clock of `search.time_s` starts at `started_s`, or now."""

    setting = "search.time_s"

    def __init__(self, request: Request, started_s: float | None = None) -> None:
        super().__init__(request)
        if request.launcher.is_queued:  # A first run may have waited in the queue since then.
            started_s = None
        self._end_s = (started_s or time.monotonic()) + (request.search.time_s or math.inf)

    @property
    def left_s(self) -> float:
        return self._end_s - time.monotonic()

    def leave_out(self, seconds: float) -> None:
        """Do not count these seconds, which have passed."""
        self._end_s += seconds
