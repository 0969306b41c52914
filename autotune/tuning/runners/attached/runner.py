"""This runner's trials are edited copies of the command after `--`."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Self

from autotune.frameworks.transformers.settings import SWITCH_BY_FIELD
from autotune.frameworks.vocabulary import fields_in_words
from autotune.schema.observer import Observer
from autotune.schema.outcome import Fidelity, Outcome
from autotune.schema.recipe import EXTRA_PREFIX, Recipe
from autotune.schema.request import Request
from autotune.schema.run import Step
from autotune.schema.template import Command
from autotune.schema.units import counted
from autotune.search.candidates import Candidate, Candidates
from autotune.storage.folder import folder_path
from autotune.tuning.runners.attached.first_run import FirstRun, first_outcome, read_first_run
from autotune.tuning.runners.attached.sharing import copies_side_by_side
from autotune.tuning.runners.attached.trial_command import draft_for, stack_of, trial_command
from autotune.tuning.runners.attached.workers import Worker, command_workers
from autotune.tuning.runners.command.pool import CommandPool
from autotune.tuning.runners.command.process import LocalProcess, Process
from autotune.tuning.runners.command.runner import CommandRunner, check_program
from autotune.tuning.runners.hook.checks import Reference
from autotune.tuning.runners.hook.files import copy_hook
from autotune.tuning.runners.hook.reports import RunReports
from autotune.tuning.runners.protocol import Runner, RunnerContext, Submission, Updates
from autotune.tuning.runners.slurm.pool import JobPool, check_job_can_run
from autotune.tuning.runners.trial_folders import new_folder


class AttachedRunner(Runner):
    """This runner gives the baseline the first run's outcome, and runs the other recipes."""

    fidelity = "full"
    startup = CommandRunner.startup
    _pool: "AttachedPool | JobPool"

    def __init__(self, request: Request, searched_fields: Sequence[str]) -> None:
        self._request = request
        self._searched_fields = searched_fields
        self.retries_by_itself = request.launcher.is_queued
        self._first_run: tuple[FirstRun, RunReports] | None = None
        self._answered: list[tuple[int, Outcome]] = []

    @classmethod
    def for_sweep(cls, request: Request, candidates: Candidates) -> Self:
        return cls(request, candidates.varied)

    @classmethod
    def command_for(cls, request: Request, number: int, recipe: Recipe) -> Command:
        folder = new_folder(folder_path(request), number)
        stack, ends_itself = stack_of(request), request.launcher.is_queued
        return trial_command(request, stack, recipe, folder, ends_itself=ends_itself)[0]

    @classmethod
    def steps_before_oom(cls, request: Request) -> int:
        # The hook tries the longest rows last, and a CPU's peak is judged only then.
        problem = request.problem
        peak_comes_last = problem.job.padded or problem.cluster.platform == "cpu"
        return request.trainer.steps if request.setup and peak_comes_last else 1

    def check(self, first_trials: Iterable[Candidate], observer: Observer) -> None:
        request = self._request
        stack = stack_of(request)
        switch_by_field = SWITCH_BY_FIELD if request.setup else {}
        implied = [field for field, name in switch_by_field.items() if name in request.extra_axes]
        fields = [name for name in self._searched_fields if name not in implied]
        searched = fields_in_words(request.problem, fields).replace(EXTRA_PREFIX, "")
        observer.status(f"Searching {searched or 'nothing: there is one recipe'}.")
        if request.setup and request.setup.settings is None and not searched:
            observer.note(
                "The script is only timed. To search its flags, name them, as in "
                "recipe.extra.workers=0,4 or trainer.batch_flags=batch_size,grad_accum."
            )
        assert request.baseline is not None, "the command is the baseline"
        if request.launcher.is_queued:
            check_job_can_run(request, self.command_for(request, 0, request.baseline))
        elif request.setup is None and request.runs_here:
            check_program(self.command_for(request, 0, request.baseline), "The command")
        # Each of these raises BadInput if the command cannot be told to run it.
        for name, values in request.extra_axes.items():
            for value in values:
                recipe = Recipe.of(request.baseline.values | {EXTRA_PREFIX + name: value})
                draft_for(request, stack, recipe, Path())
        for candidate in first_trials:
            draft_for(request, stack, candidate.recipe, Path())

    def start(self, context: RunnerContext) -> None:
        request = self._request
        first_run = read_first_run(context.folder) if request.setup else None
        if first_run:
            copy_hook(context.folder)
        # A resumed sweep that retries its baseline must run it anew.
        self._first_run = None if context.earlier_outcomes else first_run
        record, reports = first_run or (None, None)
        if request.launcher.is_queued:
            self._pool = JobPool(request, context, AttachedPool(request, context, [], reports))
        else:
            workers = _start_workers(request, context, record)
            self._pool = AttachedPool(request, context, workers, reports)
        context.exit_stack.callback(self._pool.close)

    @property
    def has_idle_workers(self) -> bool:
        # The other trials are chosen by what the baseline shows, and that is known already.
        return not self._answered and self._pool.has_idle_workers

    @property
    def can_prune(self) -> bool:
        return self._request.setup is None

    @property
    def probe_fidelities(self) -> tuple[Fidelity, ...]:
        # Only in the Trainer is the accumulation both edited and seen to be in force.
        setup = self._request.setup
        if self._request.launcher.is_queued:  # A probe would cost a second wait in the queue.
            return ()
        return ("full",) if setup and setup.settings else ()

    def submit(self, submission: Submission) -> None:
        run = submission.run
        if self._first_run and run.recipe == self._request.baseline:
            outcome = first_outcome(self._request, run, *self._first_run)
            self._answered.append((submission.number, outcome))
            self._first_run = None
        else:
            self._pool.submit(
                submission.number,
                run,
                submission.timeout_s,
                submission.pruning_point,
                is_probe=submission.probe is not None,
            )

    def updates(self) -> Updates:
        if self._answered:
            yield self._answered.pop()
        else:
            yield from self._pool.updates()

    def cancel(self) -> None:
        if isinstance(self._pool, JobPool):
            self._pool.close()


class AttachedPool(CommandPool):
    """This pool runs on Ray workers if it has any, and else one command at a time, here."""

    needs_hook = True

    def __init__(
        self,
        request: Request,
        context: RunnerContext,
        workers: list[Worker],
        first_reports: RunReports | None,
    ) -> None:
        super().__init__(request, context.folder, context.observer.note, context.earlier_outcomes)
        self._stack = stack_of(request)
        self._workers = workers
        self._busy: dict[int, Worker] = {}
        if request.baseline and first_reports and first_reports.setup and first_reports.steps:
            self._reference = Reference(
                recipe=request.baseline, setup=first_reports.setup, steps=first_reports.steps
            )

    @property
    def has_idle_workers(self) -> bool:
        return len(self._running) < max(1, len(self._workers))

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        for number, update in super().updates():
            if isinstance(update, Outcome):
                self._busy.pop(number, None)
            yield number, update

    def _command(
        self, request: Request, number: int, recipe: Recipe, folder: Path
    ) -> tuple[Command, dict[str, str]]:
        port = None
        if self._workers:
            # The first idle one is taken, so that all confirmation runs have the same devices.
            self._busy[number] = next(w for w in self._workers if w not in self._busy.values())
            port = self._busy[number].free_port() if len(self._workers) > 1 else None
        ends_itself = request.launcher.is_queued  # A job may outlive its driver.
        return trial_command(request, self._stack, recipe, folder, port, ends_itself=ends_itself)

    def _start(self, number: int, command: Command, log: Path) -> Process:
        if number in self._busy:
            return self._busy[number].start(command, log)
        return LocalProcess(command, log)

    def _hooked_fields(self, recipe: Recipe) -> list[str] | None:
        return None if self._request.setup is None else list(recipe.values)

    def _check_gpus(self, number: int, command: Command) -> str:
        return "" if self._workers else super()._check_gpus(number, command)


def _start_workers(
    request: Request, context: RunnerContext, first: FirstRun | None
) -> list[Worker]:
    """Return the Ray workers for the trials, or none if they run one at a time on this machine."""
    cluster = request.problem.cluster
    most = min(request.search.concurrency or context.max_concurrency, context.max_concurrency)
    sharing = copies_side_by_side(request, first.given_gpus if first else None, most)
    if sharing.obstacle:
        context.observer.note(f"Trials run one at a time, since {sharing.obstacle}.")
    if cluster.nodes > 1 or (request.ray.address is None and sharing.copies == 1):
        return []
    # A command that picks its own GPUs gets a whole node, as its first run did.
    size = None if sharing.obstacle and cluster.platform != "cpu" else sharing.devices
    starting = command_workers(request.ray, cluster, size, sharing.copies)
    workers = context.exit_stack.enter_context(starting)
    each = counted(sharing.devices, "CPU" if cluster.platform == "cpu" else "GPU")
    context.observer.status(
        f"Trials run on {counted(len(workers), 'Ray worker')} with {each} each."
    )
    return workers
