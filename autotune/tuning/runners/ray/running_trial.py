"""A trial in flight: its ranks' events and its deadline, until they add up to an outcome."""

import time
from dataclasses import dataclass, replace

import ray
from ray.exceptions import RayError

from autotune.schema.outcome import Outcome
from autotune.schema.run import Event, Failure, PruningPoint, Reading, Report, Run, Step
from autotune.schema.signs import is_infrastructure_fault
from autotune.tuning.runners.hangs import hang_after, has_stalled, longest_silence_s
from autotune.tuning.runners.ray import rank_logs
from autotune.tuning.runners.ray.rank_failures import with_last_words
from autotune.tuning.runners.ray.worker_group import Stream, WorkerGroup

FAILURE_GRACE_S = (
    3  # for the other ranks to report and leave; those that wait in a collective never will
)
TEARDOWN_GRACE_S = 30


@dataclass(frozen=True)
class Alone:
    """A run of one device: the trainer that runs it, and which of the group's workers does."""

    entry: str
    worker: int


class RunningTrial:
    def __init__(
        self,
        worker_group: WorkerGroup,
        run: Run,
        timeout_s: float,
        checkpoint: PruningPoint | None,
        hang_s: float,
        alone: Alone | None = None,
    ) -> None:
        """Start the run on all of the group's workers, or on one alone."""
        self.worker_group, self._checkpoint = worker_group, checkpoint
        if alone:
            self._logs = {0: worker_group.new_log(alone.worker)}
            self.streams = _by_rank([worker_group.start_alone(run, alone.entry, alone.worker)])
        else:
            self._logs = {rank: worker_group.new_log(rank) for rank in range(worker_group.size)}
            self.streams = _by_rank(
                worker_group.start(run, checkpoint.step if checkpoint else None)
            )
        self.printed: dict[int, str] = {}  # by rank, once the run has ended
        self._run, self._timeout_s, self._hang_s = run, timeout_s, hang_s
        self._devices, self._start_s = len(self._logs), time.monotonic()
        self._end_s, self._deadline_s = self._start_s, self._start_s + timeout_s
        self._progress: list[Event] = []
        self._failures: dict[int, Failure] = {}  # by rank, in the order that they came
        self._deaths: dict[int, Failure] = {}
        self._complete = self._pruned = False

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._deadline_s or self._has_hung

    @property
    def _steps(self) -> list[Step]:
        return [event for event in self._progress if isinstance(event, Step)]

    @property
    def _silent_s(self) -> float:
        return time.monotonic() - self._end_s

    @property
    def _has_hung(self) -> bool:
        return not self._complete and self._silent_s > longest_silence_s(
            self._run, self._steps, self._hang_s
        )

    @property
    def is_over(self) -> bool:
        return not self.streams or self.overdue

    def receive_all(self) -> list[Step]:
        """Events that were waiting for a busy driver do not make a trial late, so read them before the deadline."""
        events: list[Event | None] = []
        while arrived := self.ready_streams():
            events += map(self.receive, arrived)
        return [event for event in events if isinstance(event, Step)]

    def ready_streams(self) -> list[Stream]:
        return (
            ray.wait(list(self.streams), num_returns=len(self.streams), timeout=0)[0]
            if self.streams
            else []
        )

    def receive(self, stream: Stream) -> Event | None:
        """Take the next event of a stream that is ready."""
        self._end_s, rank = time.monotonic(), self.streams[stream]
        try:
            event: Event = ray.get(next(stream))
        except StopIteration:
            del self.streams[stream]
            return None
        except RayError as error:
            del self.streams[stream]
            message = f"Rank {rank} was lost ({type(error).__name__})."
            self._deaths[rank] = Failure(
                status="failed", message=message, traceback=str(error), of_machine=True
            )
            self._end_within(FAILURE_GRACE_S)
            return None
        if isinstance(event, Failure):
            is_trouble = event.status == "failed" and is_infrastructure_fault(event.message)
            self._failures.setdefault(
                rank, replace(event, of_machine=event.of_machine or is_trouble)
            )
            self._end_within(FAILURE_GRACE_S)
        else:
            self._progress.append(event)
        if isinstance(event, Reading) or (
            isinstance(event, Step) and event.number == self._run.steps
        ):
            self._complete = True
            self._end_within(TEARDOWN_GRACE_S)
        return event

    def pass_checkpoint(self) -> None:
        """Once every rank waits there, let them go on or stop."""
        steps, checkpoint = self._steps, self._checkpoint
        if (
            self.streams
            or checkpoint is None
            or len(steps) != checkpoint.step
            or self._failures
            or self._deaths
        ):
            return
        self._checkpoint = None
        self._complete = self._pruned = checkpoint.should_stop(steps)
        self.streams = _by_rank(self.worker_group.go_on(stop=self._pruned))
        if self._pruned:
            self._end_within(TEARDOWN_GRACE_S)

    def land(self) -> Outcome:
        report = self.report()
        return replace(
            Outcome.from_events(self._run, report.events, pruned=self._pruned),
            device_s=report.device_s,
        )

    def report(self) -> Report:
        """It ends the flight. A gang that may be in a bad state is killed, and gets new actors for its next trial."""
        crashed = any(failure.status == "failed" for failure in self._failures.values())
        reached = len(self._steps)
        paused = (
            self._checkpoint is not None and reached >= self._checkpoint.step - 1
        )  # some rank may be, at least
        end_s = time.monotonic() if self.streams else self._end_s
        lateness = [self._lateness()] if self.streams else []
        # Torch keeps an overlap's symmetric memory for good, under a group's name that the next trial would reuse.
        if self.streams or self._deaths or crashed or paused or self._run.recipe.tp_overlap:
            self.worker_group.kill()
        self.printed = rank_logs.collect(self._logs)
        events = self._progress if self._complete else [*self._progress, *self._causes(), *lateness]
        return Report(events=tuple(events), device_s=self._devices * (end_s - self._start_s))

    def _causes(self) -> list[Failure]:
        """The likeliest root cause first: when one rank goes, its peers fail with errors about their connections."""
        failures = [
            with_last_words(failure, self.printed.get(rank, ""), has_died=False)
            for rank, failure in self._failures.items()
        ]
        deaths = [
            with_last_words(death, self.printed.get(rank, ""), has_died=True)
            for rank, death in self._deaths.items()
        ]
        diagnosed = [failure for failure in [*failures, *deaths] if failure.status != "failed"]
        return [*diagnosed, *deaths, *sorted(failures, key=lambda failure: failure.of_machine)]

    def _lateness(self) -> Failure:
        if self._has_hung:
            return hang_after(self._steps, self._silent_s)
        return Failure(
            status="timeout",
            message=f"Not finished after {self._timeout_s:.0f} s (trainer.timeout_s).",
            of_machine=has_stalled(self._steps, self._silent_s),
        )

    def _end_within(self, grace_s: float) -> None:
        self._deadline_s = min(self._deadline_s, time.monotonic() + grace_s)


def _by_rank(streams: list[Stream]) -> dict[Stream, int]:
    return {stream: rank for rank, stream in enumerate(streams)}
