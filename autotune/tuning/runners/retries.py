"""An infrastructure failure says nothing of the recipe, so the run is tried once more."""

import math
from collections.abc import Callable
from dataclasses import replace

from autotune.schema.outcome import Outcome
from autotune.schema.run import Step
from autotune.tuning.runners.protocol import Runner, Submission, Updates


class Retrier:
    """A retrier submits runs to any runner, and hides one infrastructure failure of each."""

    def __init__(
        self,
        runner: Runner,
        limit_timeout: Callable[[float], float],
        note: Callable[[str], None],
        device_s_left: Callable[[], float] = lambda: math.inf,
    ) -> None:
        """`limit_timeout` shortens a timeout to the time that the sweep has left."""
        self._runner = runner
        self._limit_timeout = limit_timeout
        self._note = note
        self._device_s_left = device_s_left
        # Each running trial's number is a key of exactly one of these.
        self._first_attempts: dict[int, Submission] = {}
        self._lost_device_s: dict[int, float] = {}

    @property
    def has_idle_workers(self) -> bool:
        """Whether the runner can take another submission."""
        return self._runner.has_idle_workers

    def submit(self, submission: Submission) -> None:
        """Begin or queue a run, without waiting for it."""
        self._first_attempts[submission.number] = submission
        self._runner.submit(submission)

    def updates(self) -> Updates:
        """Yield what happens until a run ends for good. Its device time includes both attempts."""
        while self._first_attempts or self._lost_device_s:
            for number, update in self._runner.updates():
                if isinstance(update, Step):
                    yield number, update
                elif self._retry(number, update):
                    break
                else:
                    device_s = (update.device_s or 0) + self._lost_device_s.pop(number, 0)
                    yield number, replace(update, device_s=device_s)
                    return

    def _retry(self, number: int, outcome: Outcome) -> bool:
        """Submit the run again if its outcome calls for that, and return whether it did."""
        submission = self._first_attempts.pop(number, None)
        if submission is None or not outcome.of_machine or self._runner.retries_by_itself:
            return False
        left_device_s = self._device_s_left() - (outcome.device_s or 0)
        affordable_s = left_device_s / submission.run.problem.cluster.devices
        timeout_s = self._limit_timeout(min(submission.timeout_s, affordable_s))
        if timeout_s <= 0:
            return False
        self._note(
            f"Trial {number} runs again, since the machines may be at fault. {outcome.message}"
        )
        self._lost_device_s[number] = outcome.device_s or 0
        # It is not pruned, since the pruner still holds the first attempt's steps.
        self._runner.submit(replace(submission, timeout_s=timeout_s, pruning_point=None))
        return True
