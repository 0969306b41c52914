"""A trial in flight: its ranks' events and its deadline, until they add up to an outcome."""

import time
from dataclasses import replace

import ray
from ray.exceptions import RayError

from autotune.schema.outcome import Outcome
from autotune.schema.run import Checkpoint, Event, Failure, Reading, Report, Run, Step
from autotune.workers.gang import Gang, Stream
from autotune.workers.retries import MACHINE_TROUBLE, has_stalled

FAILURE_GRACE_S = 3  # for the other ranks to report and leave; those that wait in a collective never will
TEARDOWN_GRACE_S = 30


class Flight:
    def __init__(
        self, gang: Gang, run: Run, timeout_s: float, checkpoint: Checkpoint | None, stream: Stream | None = None
    ) -> None:
        """It starts the run on the whole gang, unless it is given the stream of one that has begun."""
        self.gang, self._checkpoint = gang, checkpoint
        self.streams = _by_rank([stream] if stream else gang.start(run, checkpoint.step if checkpoint else None))
        self._run, self._timeout_s = run, timeout_s
        self._devices, self._start_s = 1 if stream else gang.size, time.monotonic()
        self._end_s, self._deadline_s = self._start_s, self._start_s + timeout_s
        self._progress: list[Event] = []
        self._failures: list[Failure] = []
        self._deaths: list[Failure] = []
        self._complete = self._pruned = False

    @property
    def overdue(self) -> bool:
        return time.monotonic() > self._deadline_s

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
        return ray.wait(list(self.streams), num_returns=len(self.streams), timeout=0)[0] if self.streams else []

    def receive(self, stream: Stream) -> Event | None:
        """Take the next event of a stream that is ready."""
        self._end_s = time.monotonic()
        try:
            event: Event = ray.get(next(stream))
        except StopIteration:
            del self.streams[stream]
            return None
        except RayError as error:
            message = f"Rank {self.streams.pop(stream)} was lost ({type(error).__name__})."
            self._deaths.append(Failure(status="failed", message=message, traceback=str(error), of_machine=True))
            self._end_within(FAILURE_GRACE_S)
            return None
        if isinstance(event, Failure):
            is_trouble = event.status == "failed" and bool(MACHINE_TROUBLE.search(event.message))
            self._failures.append(replace(event, of_machine=event.of_machine or is_trouble))
            self._end_within(FAILURE_GRACE_S)
        else:
            self._progress.append(event)
        if isinstance(event, Reading) or (isinstance(event, Step) and event.number == self._run.steps):
            self._complete = True
            self._end_within(TEARDOWN_GRACE_S)
        return event

    def pass_checkpoint(self) -> None:
        """Once every rank waits there, let them go on or stop."""
        steps, checkpoint = [event for event in self._progress if isinstance(event, Step)], self._checkpoint
        if self.streams or checkpoint is None or len(steps) != checkpoint.step or self._failures or self._deaths:
            return
        self._checkpoint = None
        self._complete = self._pruned = checkpoint.should_stop(steps)
        self.streams = _by_rank(self.gang.go_on(stop=self._pruned))
        if self._pruned:
            self._end_within(TEARDOWN_GRACE_S)

    def land(self) -> Outcome:
        report = self.report()
        return replace(Outcome.from_events(self._run, report.events, pruned=self._pruned), device_s=report.device_s)

    def report(self) -> Report:
        """It ends the flight. A gang that may be in a bad state is killed, and gets new actors for its next trial."""
        crashed = any(failure.status == "failed" for failure in self._failures)
        reached = sum(isinstance(event, Step) for event in self._progress)
        paused = self._checkpoint is not None and reached >= self._checkpoint.step - 1  # some rank may be, at least
        # Torch keeps an overlap's symmetric memory for good, under a group's name that the next trial would reuse.
        if self.streams or self._deaths or crashed or paused or self._run.recipe.tp_overlap:
            self.gang.kill()
        events = self._progress if self._complete else [*self._progress, *self._causes()]
        end_s = time.monotonic() if self.streams else self._end_s
        return Report(events=tuple(events), device_s=self._devices * (end_s - self._start_s))

    def _causes(self) -> list[Failure]:
        """The likeliest root cause first: when one rank goes, its peers fail with errors about their connections."""
        diagnosed = [failure for failure in self._failures if failure.status != "failed"]
        raised = sorted(self._failures, key=lambda failure: failure.of_machine)
        steps = [event for event in self._progress if isinstance(event, Step)]
        late = Failure(
            status="timeout",
            message=f"Not finished after {self._timeout_s:.0f} s (trainer.timeout_s).",
            of_machine=has_stalled(steps, time.monotonic() - self._end_s),
        )
        return [*diagnosed, *self._deaths, *raised, *([late] if self.streams else [])]

    def _end_within(self, grace_s: float) -> None:
        self._deadline_s = min(self._deadline_s, time.monotonic() + grace_s)


def _by_rank(streams: list[Stream]) -> dict[Stream, int]:
    return {stream: rank for rank, stream in enumerate(streams)}
