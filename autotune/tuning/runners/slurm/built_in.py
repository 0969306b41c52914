"""In a job, the built-in trainer runs under torchrun, and prints its events to the log."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from autotune.inputs.logs.steps import LoggedSteps
from autotune.schema.outcome import Launched, Outcome
from autotune.schema.problem import Problem
from autotune.schema.request import Request
from autotune.schema.run import Event, Failure, PruningPoint, Run, Step
from autotune.schema.template import Command
from autotune.search.candidates import Candidates
from autotune.tuning.runners.command.built_in import built_in_command, events_in, root_cause_first
from autotune.tuning.runners.command.pool import LOG, FollowedRun, write_run_files
from autotune.tuning.runners.command.process import Process
from autotune.tuning.runners.command.runner import CommandRunner
from autotune.tuning.runners.command.running_command import RunningCommand
from autotune.tuning.runners.protocol import Runner, RunnerContext, Submission, Updates
from autotune.tuning.runners.slurm.client import check_installed
from autotune.tuning.runners.slurm.pool import JobPool
from autotune.tuning.runners.stand_in import StandIn


class BuiltInJobRunner(StandIn, Runner):
    """This runner trains the whole job in one of our own trainers, with a job for each trial."""

    fidelity = "full"
    startup = CommandRunner.startup
    retries_by_itself = True
    _pool: JobPool

    def __init__(self, request: Request) -> None:
        self._request = request

    @classmethod
    def for_sweep(cls, request: Request, candidates: Candidates) -> Self:
        check_installed()
        return cls(request)

    def start(self, context: RunnerContext) -> None:
        self._sweep = context.folder
        self._pool = JobPool(self._request, context, BuiltInRuns(self._request, self._sweep))
        context.exit_stack.callback(self._pool.close)

    @property
    def has_idle_workers(self) -> bool:
        return self._pool.has_idle_workers

    @property
    def can_prune(self) -> bool:
        # A stand-in's steps do not compare with the best trial's, which have been carried over.
        return self._request.stand_in is None

    def submit(self, submission: Submission) -> None:
        self._pool.submit(
            submission.number, submission.run, submission.timeout_s, submission.pruning_point
        )

    def updates(self) -> Updates:
        return self._pool.updates()

    def cancel(self) -> None:
        self._pool.close()

    def side_by_side(self, runs: Sequence[Run], entry: str, timeout_s: float) -> list[Outcome]:
        kind = BuiltInRuns(self._request, self._sweep, entry)
        return self._pool.run_together(runs, kind, timeout_s)


class BuiltInRuns:
    """These are runs of the trainer `entry`, which is by default the request's."""

    def __init__(self, request: Request, sweep: Path, entry: str | None = None) -> None:
        self._request = request
        self._sweep = sweep
        self._entry = entry

    def write_run(self, number: int, run: Run, folder: Path) -> Command:
        """Make a run's folder with its run file, and return its command."""
        command, files = built_in_command(self._request, run, folder, self._entry)
        write_run_files(folder, command, files)
        return command

    def follow(
        self,
        process: Process,
        run: Run,
        folder: Path,
        command: str,
        timeout_s: float,
        pruning_point: PruningPoint | None,
    ) -> FollowedRun:
        """Begin to read the events of a run that has started."""
        hang_s = self._request.trainer.hang_s
        running = _RunningTrainer(process, folder / LOG, run, timeout_s, hang_s, pruning_point)
        launched = Launched(command=command, log=str((folder / LOG).relative_to(self._sweep)))
        return FollowedRun(run.recipe, False, running, LoggedSteps(run, None), launched)

    def collect(self, trial: FollowedRun) -> Outcome:
        """Return the outcome of a run that is over. It is not that of a command of the user's."""
        outcome = trial.running.collect(self._request.problem)
        return replace(outcome, rank_logs=trial.launched.log)


class _RunningTrainer(RunningCommand):
    """This takes its steps and its failures from the trainer's events, and not from plain text."""

    def __init__(
        self,
        process: Process,
        log: Path,
        run: Run,
        timeout_s: float,
        hang_s: float,
        pruning_point: PruningPoint | None,
    ) -> None:
        super().__init__(
            process, log, run, LoggedSteps(run, None), timeout_s, hang_s, pruning_point
        )
        self._events: list[Event] = []

    @property
    def is_over(self) -> bool:
        if self._has_all_steps:  # It ends by itself, and may yet report a probe or a failure.
            return self._process.has_exited() or self.elapsed_s > self._timeout_s
        return super().is_over

    def collect(self, problem: Problem) -> Outcome:
        exit_status = self._stop_and_read()
        events = root_cause_first(self._events)
        has_failed = any(isinstance(event, Failure) for event in events)
        if not (has_failed or self._has_all_steps or self._is_pruned):
            events.append(self._unfinished(exit_status, advice=""))
        pruned = self._is_pruned and not self._has_all_steps
        return Outcome.from_events(self._run, events, pruned=pruned)

    def _read(self, text: str) -> None:
        self._events += events_in(text)
        self._take_steps([event for event in self._events if isinstance(event, Step)], text)
