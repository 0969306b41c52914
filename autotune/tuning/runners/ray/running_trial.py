"""A running trial gathers its ranks' events and watches its deadline, until it has an outcome."""

import time
from dataclasses import dataclass, replace

import ray
from ray.exceptions import RayError

from autotune.schema.outcome import Outcome
from autotune.schema.run import Event, Failure, FinalEvent, PruningPoint, Run, RunReport, Step
from autotune.schema.signs import is_infrastructure_fault
from autotune.tuning.runners.hangs import hang_failure, has_stalled, longest_silence_s
from autotune.tuning.runners.ray import rank_logs
from autotune.tuning.runners.ray.rank_failures import with_rank_log
from autotune.tuning.runners.ray.worker_group import EventStream, WorkerGroup

FAILURE_GRACE_S = 3
"""The time for the other ranks to report and leave. Those that wait in a collective never will."""
TEARDOWN_GRACE_S = 30
"""The time for the ranks to leave, once the run has given its whole result."""


@dataclass(frozen=True)
class SingleWorker:
    """A run of one device names its trainer, and the one worker of the group that runs it."""

    entry: str
    index: int


class RunningTrial:
    """A running trial is one run on a worker group, from its start until it is collected.

    Attributes:
        worker_group: The group that runs it.
        streams: The streams of events that have not ended yet, each with its rank.
        printed: What each rank printed. It is empty until the run has been finished.
    """

    def __init__(
        self,
        worker_group: WorkerGroup,
        run: Run,
        timeout_s: float,
        pruning_point: PruningPoint | None,
        hang_s: float,
        single_worker: SingleWorker | None = None,
    ) -> None:
        """Start the run on all of the group's workers, or on a single one."""
        if single_worker:
            self._logs = {0: worker_group.new_log(single_worker.index)}
            streams = [worker_group.start_alone(run, single_worker.entry, single_worker.index)]
        else:
            actors = worker_group.actors_by_rank(run)
            self._logs = {rank: worker_group.new_log(actor) for rank, actor in enumerate(actors)}
            streams = worker_group.start(run, pruning_point.step if pruning_point else None)
        self.worker_group = worker_group
        self.streams = _with_ranks(streams)
        self.printed: dict[int, str] = {}

        self._run = run
        self._pruning_point = pruning_point
        self._timeout_s = timeout_s
        self._hang_s = hang_s
        self._start_s = time.monotonic()
        self._last_event_s = self._start_s
        self._deadline_s = self._start_s + timeout_s

        self._progress: list[Event] = []  # This holds every event but the failures.
        # These are by rank, in the order that they came. A rank that dies reports nothing itself.
        self._failures: dict[int, Failure] = {}
        self._deaths: dict[int, Failure] = {}
        self._is_complete = False
        self._is_pruned = False

    @property
    def is_over(self) -> bool:
        """Return whether every rank has ended, or the run has passed its deadline or hung."""
        return not self.streams or time.monotonic() > self._deadline_s or self._has_hung

    @property
    def _steps(self) -> list[Step]:
        return [event for event in self._progress if isinstance(event, Step)]

    @property
    def _silent_s(self) -> float:
        return time.monotonic() - self._last_event_s

    @property
    def _has_hung(self) -> bool:
        if self._is_complete:
            return False
        return self._silent_s > longest_silence_s(self._run, self._steps, self._hang_s)

    def receive(self) -> list[Step]:
        """Take all the events that have arrived, and return the steps among them.

        Call this before `is_over`: events that waited for a busy driver do not make a trial late.
        """
        steps = []
        while ready := self._ready_streams():
            for stream in ready:
                event = self._receive_from(stream)
                if isinstance(event, Step):
                    steps.append(event)
        return steps

    def pass_pruning_point(self) -> None:
        """If every rank has paused at the pruning point, tell them all to go on or to stop."""
        pruning_point = self._pruning_point
        if pruning_point is None or self.streams or self._failures or self._deaths:
            return
        steps = self._steps
        if len(steps) != pruning_point.step:
            return
        self._pruning_point = None
        self._is_pruned = pruning_point.should_stop(steps)
        self._is_complete = self._is_pruned
        self.streams = _with_ranks(self.worker_group.resume(stop=self._is_pruned))
        if self._is_pruned:
            self._end_within(TEARDOWN_GRACE_S)

    def collect(self) -> Outcome:
        """Finish the run, and return its outcome."""
        report = self.finish()
        outcome = Outcome.from_events(self._run, report.events, pruned=self._is_pruned)
        return replace(outcome, device_s=report.device_s)

    def finish(self) -> RunReport:
        """End the run, fetch its ranks' logs and return its events.

        A worker group that may be in a bad state is killed, and gets new actors for its next trial.
        """
        end_s = time.monotonic() if self.streams else self._last_event_s
        timeouts = [self._timeout_failure()] if self.streams else []
        if not self._leaves_workers_usable:
            self.worker_group.kill()
        self.printed = rank_logs.collect(self._logs)
        events = list(self._progress)
        if not self._is_complete:
            events += [*self._failures_by_likely_cause(), *timeouts]
        devices = len(self._logs)
        return RunReport(events=tuple(events), device_s=devices * (end_s - self._start_s))

    @property
    def _leaves_workers_usable(self) -> bool:
        if self.streams or self._deaths:
            return False
        if any(failure.status == "failed" for failure in self._failures.values()):
            return False
        # Some rank may have paused at the pruning point, even if rank 0 is a step short of it.
        if self._pruning_point and len(self._steps) >= self._pruning_point.step - 1:
            return False
        # Torch keeps an overlap's symmetric memory for good, under a process group's name that the
        # next trial would reuse.
        return not self._run.recipe.tp_overlap

    def _ready_streams(self) -> list[EventStream]:
        if not self.streams:
            return []
        ready, _ = ray.wait(list(self.streams), num_returns=len(self.streams), timeout=0)
        return ready

    def _receive_from(self, stream: EventStream) -> Event | None:
        """Record and return the next event of a stream that is ready, or None if it has ended."""
        self._last_event_s = time.monotonic()
        rank = self.streams[stream]
        try:
            event: Event = ray.get(next(stream))
        except StopIteration:
            del self.streams[stream]
            return None
        except RayError as error:
            del self.streams[stream]
            self._record_death(rank, error)
            return None
        if isinstance(event, Failure):
            self._record_failure(rank, event)
        else:
            self._record_progress(event)
        return event

    def _record_death(self, rank: int, error: RayError) -> None:
        self._deaths[rank] = Failure(
            status="failed",
            message=f"Rank {rank} was lost ({type(error).__name__}).",
            traceback=str(error),
            of_machine=True,
        )
        self._end_within(FAILURE_GRACE_S)

    def _record_failure(self, rank: int, failure: Failure) -> None:
        if failure.status == "failed" and is_infrastructure_fault(failure.message):
            failure = replace(failure, of_machine=True)
        self._failures.setdefault(rank, failure)
        self._end_within(FAILURE_GRACE_S)

    def _record_progress(self, event: Event) -> None:
        self._progress.append(event)
        is_last_step = isinstance(event, Step) and event.number == self._run.steps
        if is_last_step or isinstance(event, FinalEvent):
            self._is_complete = True
            self._end_within(TEARDOWN_GRACE_S)

    def _failures_by_likely_cause(self) -> list[Failure]:
        """Return the ranks' failures, with the likeliest root cause first.

        When one rank goes, its peers fail with errors about their connections, so those come last.
        """
        failures = [
            with_rank_log(failure, self.printed.get(rank, ""), has_died=False)
            for rank, failure in self._failures.items()
        ]
        deaths = [
            with_rank_log(death, self.printed.get(rank, ""), has_died=True)
            for rank, death in self._deaths.items()
        ]
        diagnosed = [failure for failure in [*failures, *deaths] if failure.status != "failed"]
        return [*diagnosed, *deaths, *sorted(failures, key=lambda failure: failure.of_machine)]

    def _timeout_failure(self) -> Failure:
        if self._has_hung:
            return hang_failure(self._steps, self._silent_s)
        return Failure(
            status="timeout",
            message=f"Not finished after {self._timeout_s:.0f} s (trainer.timeout_s).",
            of_machine=has_stalled(self._steps, self._silent_s),
        )

    def _end_within(self, grace_s: float) -> None:
        self._deadline_s = min(self._deadline_s, time.monotonic() + grace_s)


def _with_ranks(streams: list[EventStream]) -> dict[EventStream, int]:
    return {stream: rank for rank, stream in enumerate(streams)}
