"""This runner's trials are the user's own command."""

import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Self

from autotune.frameworks.vocabulary import fields_in_words
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.template import Command
from autotune.search.candidates import Candidate, Candidates
from autotune.storage.folder import folder_path
from autotune.tuning.runners.command.pool import CommandPool
from autotune.tuning.runners.command.trial_command import trial_command
from autotune.tuning.runners.protocol import (
    Runner,
    RunnerContext,
    StartupTimes,
    Submission,
    Updates,
)
from autotune.tuning.runners.slurm.pool import JobPool, check_job_can_run
from autotune.tuning.runners.trial_folders import new_folder


class CommandRunner(Runner):
    """This runner starts the user's launcher once for each run, and reads the steps in its log."""

    fidelity = "full"
    # A command starts its processes anew, and may also build its kernels and index its data.
    startup = StartupTimes(expected_s=60, expected_on_a_cpu_s=15, allowed_s=1200)
    _pool: CommandPool | JobPool

    def __init__(self, request: Request, searched_fields: Sequence[str]) -> None:
        self._request = request
        self._searched_fields = searched_fields
        self.retries_by_itself = request.launcher.is_queued

    @classmethod
    def for_sweep(cls, request: Request, candidates: Candidates) -> Self:
        # The devices are not checked, since only the launcher knows where to find them.
        return cls(request, candidates.varied)

    @classmethod
    def command_for(cls, request: Request, number: int, recipe: Recipe) -> Command:
        command, _ = trial_command(request, recipe, _next_folder(request, number))
        return command

    def check(self, first_trials: Iterable[Candidate], observer: Observer) -> None:
        searched = fields_in_words(self._request.problem, self._searched_fields)
        observer.status(f"Searching {searched or 'nothing: there is one recipe'}.")
        for number, candidate in enumerate(first_trials):
            command = self.command_for(self._request, number, candidate.recipe)
            if self._request.launcher.is_queued:
                check_job_can_run(self._request, command)
            # A program in the trial's own folder is yet to be written.
            elif not command.words[0].startswith(str(_next_folder(self._request, number))):
                check_program(command, "trainer.command")

    def start(self, context: RunnerContext) -> None:
        request = self._request
        here = CommandPool(request, context.folder, context.observer.note, context.earlier_outcomes)
        self._pool = JobPool(request, context, here) if request.launcher.is_queued else here
        context.exit_stack.callback(self._pool.close)

    @property
    def has_idle_workers(self) -> bool:
        return self._pool.has_idle_workers

    @property
    def can_prune(self) -> bool:
        return True

    def submit(self, submission: Submission) -> None:
        self._pool.submit(
            submission.number, submission.run, submission.timeout_s, submission.pruning_point
        )

    def updates(self) -> Updates:
        return self._pool.updates()

    def cancel(self) -> None:
        if isinstance(self._pool, JobPool):
            self._pool.close()


def _next_folder(request: Request, number: int) -> Path:
    """Return the folder that the next run of that trial will have."""
    return new_folder(folder_path(request), number).absolute()


def check_program(command: Command, subject: str) -> None:
    """Raise BadInput if the command's first word is not a program on this machine."""
    program = command.words[0]
    if shutil.which(program, path=command.environment.get("PATH")):
        return
    if Path(program).is_file():
        suggestion = "Name its interpreter first, such as {python} or bash"
    else:
        suggestion = "Give its path"
    raise BadInput(f"{subject} starts with {program}, which is not a program here. {suggestion}.")
