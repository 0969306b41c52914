"""The job pool runs each trial as a job, and submits it again after an infrastructure failure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.request import Request
from autotune.schema.run import PruningPoint, Run, Step
from autotune.schema.template import Command
from autotune.tuning.runners.command.pool import FollowedRun
from autotune.tuning.runners.command.process import Process
from autotune.tuning.runners.protocol import RunnerContext, Updates, wait_for_outcome
from autotune.tuning.runners.slurm.client import check_installed
from autotune.tuning.runners.slurm.job import Job
from autotune.tuning.runners.slurm.queue import Queue
from autotune.tuning.runners.slurm.records import Subject
from autotune.tuning.runners.slurm.tasks import tasks_of
from autotune.tuning.runners.trial_folders import new_folder

JOBS_AT_ONCE = 3
"""With more in the queue, fewer trials would be chosen by what the others have shown."""


class Runs(Protocol):
    """This writes the files of one kind of run, and reads its output. `CommandPool` is one."""

    def write_run(self, number: int, run: Run, folder: Path) -> Command:
        """Make a run's folder with its files, and return its command."""

    def follow(
        self,
        process: Process,
        run: Run,
        folder: Path,
        command: str,
        timeout_s: float,
        pruning_point: PruningPoint | None,
    ) -> FollowedRun:
        """Begin to read the output of a run that has started."""

    def collect(self, trial: FollowedRun) -> Outcome:
        """Return the outcome of a run that is over."""


def check_job_can_run(request: Request, command: Command) -> None:
    """Raise BadInput if no job could run the command. Its program need only be on the nodes."""
    tasks_of(command, request.launcher, request.problem.cluster)
    check_installed()


@dataclass(kw_only=True)
class _QueuedRun:
    number: int
    run: Run
    runs: Runs
    subject: Subject
    job: Job
    pruning_point: PruningPoint | None = None
    followed: FollowedRun | None = None
    retries: int = 0


class JobPool:
    """A run is followed only from its job's start, so the wait in the queue counts for nothing."""

    def __init__(self, request: Request, context: RunnerContext, runs: Runs) -> None:
        self._request = request
        self._context = context
        self._runs = runs
        self._queue = Queue(
            request.launcher, context.folder, context.observer, context.stored_logs, context.waited
        )
        self._queued: dict[int, _QueuedRun] = {}

    @property
    def has_idle_workers(self) -> bool:
        """Whether `search.concurrency` allows another job."""
        return len(self._queued) < (self._request.search.concurrency or JOBS_AT_ONCE)

    def submit(
        self,
        number: int,
        run: Run,
        timeout_s: float,
        pruning_point: PruningPoint | None = None,
        *,
        is_probe: bool = False,
    ) -> None:
        """Submit a job for the trial, or take over the one that an earlier driver submitted."""
        assert not is_probe, "a probe would cost a second wait in the queue"
        model = self._request.shape_label(run.problem.model)
        subject = Subject(model=model, recipe=run.recipe.values)
        self._enqueue(number, run, self._runs, subject, timeout_s)
        self._queued[number].pruning_point = pruning_point

    def updates(self) -> Updates:
        """Yield what happens to each trial, with its number, until one ends."""
        while self._queued:
            for queued in self._queued.values():
                for step in self._receive(queued):
                    yield queued.number, step
                if outcome := self._outcome(queued):
                    del self._queued[queued.number]
                    yield queued.number, outcome
                    return
            self._queue.wait()

    def run_together(self, runs: Sequence[Run], kind: Runs, timeout_s: float) -> list[Outcome]:
        """Return the outcomes of runs that are not trials, each of which is a job of its own."""
        assert not self._queued, "the quality gate waits for the running trials"
        timeout_s = min(timeout_s, self._context.device_s_left() / len(runs))
        for index, run in enumerate(runs):
            detail = f"{run.problem.model.name} {run.recipe.values} seed {run.problem.job.seed}"
            self._enqueue(index, run, kind, Subject(detail=detail), timeout_s)
        outcomes: dict[int, Outcome] = {}
        while self._queued:
            index, outcome = wait_for_outcome(self.updates(), Observer())
            outcomes[index] = outcome
        return [outcomes[index] for index in range(len(runs))]

    def close(self) -> None:
        """Cancel the sweep's jobs."""
        self._queue.close()

    def _enqueue(
        self, number: int, run: Run, runs: Runs, subject: Subject, timeout_s: float
    ) -> None:
        job = self._queue.take_over(subject, number if subject.recipe else None)
        job = job or self._new_job(number, run, runs, subject, timeout_s)
        self._queued[number] = _QueuedRun(
            number=number, run=run, runs=runs, subject=subject, job=job
        )

    def _new_job(
        self, number: int, run: Run, runs: Runs, subject: Subject, timeout_s: float
    ) -> Job:
        trial_number = number if subject.recipe else None
        folder = new_folder(self._context.folder, "gate" if trial_number is None else number)
        command = runs.write_run(number, run, folder)
        cluster = run.problem.cluster
        return self._queue.submit(
            subject, trial_number, command, folder=folder, cluster=cluster, timeout_s=timeout_s
        )

    def _receive(self, queued: _QueuedRun) -> Iterator[Step]:
        job, record = queued.job, queued.job.record
        if job.has_started and queued.followed is None:
            queued.followed = queued.runs.follow(
                job, queued.run, job.folder, record.command, record.timeout_s, queued.pruning_point
            )
            queued.followed.running.allow_for(job.running_s, self._request.launcher.file_lag_s)
        if queued.followed:
            yield from queued.followed.running.receive()

    def _outcome(self, queued: _QueuedRun) -> Outcome | None:
        """Return the run's outcome if it has ended for good, and submit it again if that is due."""
        job, followed = queued.job, queued.followed
        if not (followed.running.is_over if followed else job.has_exited()):
            return None
        self._queue.check_command_began(job)
        outcome = Outcome(status="failed", message="Its job did not start.")
        if followed:
            outcome = queued.runs.collect(followed)
        outcome = replace(outcome, device_s=job.record.devices * job.running_s)
        if outcome.status in ("failed", "timeout") and job.interruption:
            outcome = replace(outcome, status="failed", message=job.interruption, of_machine=True)
        elif job.has_ended and job.is_past_its_deadline:
            # Its log ends with Slurm's signals, which look like an infrastructure failure.
            outcome = replace(outcome, of_machine=False)
        if outcome.of_machine and self._retry(queued, outcome):
            return None
        # A time-out may be dropped, and a run of the gate is stored only as a verdict.
        may_be_stored = followed and queued.subject.recipe and outcome.status != "timeout"
        self._queue.finish(job, is_given_up=not may_be_stored)
        return outcome

    def _retry(self, queued: _QueuedRun, outcome: Outcome) -> bool:
        """Submit the run again if the retries and the budgets allow it, and return whether so."""
        context, record = self._context, queued.job.record
        others = [other.job.record for other in self._queued.values() if other is not queued]
        taken_s = (outcome.device_s or 0) + sum(job.devices * job.timeout_s for job in others)
        affordable_s = (context.device_s_left() - taken_s) / record.devices
        timeout_s = context.limit_timeout(min(record.timeout_s, affordable_s))
        if queued.retries == self._request.launcher.retries or timeout_s <= 0:
            return False
        name = f"Trial {queued.number}" if queued.subject.recipe else "A run of the quality gate"
        context.observer.note(
            f"{name} runs again, since the machines may be at fault. {outcome.message}"
        )
        self._queue.discard(queued.job)
        queued.job = self._new_job(
            queued.number, queued.run, queued.runs, queued.subject, timeout_s
        )
        # It is not pruned, since the pruner still holds the first attempt's steps.
        queued.followed = queued.pruning_point = None
        queued.retries += 1
        return True
