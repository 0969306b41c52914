"""A run that the machines spoilt says nothing of its recipe, so it runs once more."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Protocol

from autotune.schema.outcome import Outcome
from autotune.schema.run import PruningPoint, Run, Step


class Runner(Protocol):
    @property
    def has_idle_workers(self) -> bool: ...

    def submit(
        self, number: int, run: Run, timeout_s: float, checkpoint: PruningPoint | None = None
    ) -> None: ...

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        """What happens to each trial, by its number, until one ends."""


class Retrying:
    def __init__(
        self, runner: Runner, cut: Callable[[float], float], note: Callable[[str], None]
    ) -> None:
        """`cut` shortens a timeout to the time that the sweep has left."""
        self._runner, self._cut, self._note = runner, cut, note
        self._first_runs: dict[int, tuple[Run, float]] = {}
        self._spoilt_device_s: dict[int, float] = {}

    @property
    def has_idle_workers(self) -> bool:
        return self._runner.has_idle_workers

    def submit(
        self, number: int, run: Run, timeout_s: float, checkpoint: PruningPoint | None = None
    ) -> None:
        self._first_runs[number] = run, timeout_s
        self._runner.submit(number, run, timeout_s, checkpoint)

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        while self._first_runs or self._spoilt_device_s:
            for number, update in self._runner.updates():
                if isinstance(update, Step):
                    yield number, update
                elif self._retries(number, update):
                    break
                else:
                    device_s = (update.device_s or 0) + self._spoilt_device_s.pop(number, 0)
                    yield number, replace(update, device_s=device_s)
                    return

    def _retries(self, number: int, outcome: Outcome) -> bool:
        first = self._first_runs.pop(number, None)
        if first is None or not outcome.of_machine or (timeout_s := self._cut(first[1])) <= 0:
            return False
        self._note(
            f"Trial {number} runs again, since the machines may be at fault. {outcome.message}"
        )
        self._spoilt_device_s[number] = outcome.device_s or 0
        self._runner.submit(
            number, first[0], timeout_s
        )  # unpruned: the pruner keeps the first run's steps
        return True
