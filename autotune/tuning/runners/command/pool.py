"""Takes the place of Ray's pool. Each run has a new folder, so none finds a checkpoint of another."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.outcome import Launched, Outcome
from autotune.schema.request import Request
from autotune.schema.run import PruningPoint, Run, Step
from autotune.schema.template import Command
from autotune.tuning.runners.command.busy_gpus import held_at_the_oom, held_before_the_trial
from autotune.tuning.runners.command.running_command import RunningCommand
from autotune.tuning.runners.command.steps import LoggedSteps
from autotune.tuning.runners.command.trial_command import SCRATCH, trial_command
from autotune.tuning.runners.trial_folders import new_folder

LOG = "log.txt"
POLL_S = 0.05


def check_program(command: Command) -> None:
    if not shutil.which(program := command.words[0], path=command.environment.get("PATH")):
        way_out = (
            "Name its interpreter first, such as {python} or bash"
            if Path(program).is_file()
            else "Give its path"
        )
        raise BadInput(
            f"trainer.command starts with {program}, which is not a program here. {way_out}."
        )


@dataclass(frozen=True)
class _Running:
    job: RunningCommand
    logged: LoggedSteps
    launched: Launched
    busy_gpu: str  # what held its GPUs as it started, if anything


class CommandPool:
    def __init__(
        self,
        request: Request,
        sweep: Path,
        note: Callable[[str], None] | None = None,
        earlier: Iterable[Outcome] = (),
    ) -> None:
        """`earlier` are the outcomes of the sweep's stored trials."""
        self._request, self._sweep, self._note = request, sweep, note
        self._jobs: dict[int, _Running] = {}
        self._known_figures = {name for outcome in earlier for name in outcome.logged_figures}

    @property
    def has_idle_workers(self) -> bool:
        return len(self._jobs) < (self._request.search.concurrency or 1)

    def submit(
        self, number: int, run: Run, timeout_s: float, checkpoint: PruningPoint | None = None
    ) -> None:
        folder = new_folder(self._sweep, number)
        command, files = trial_command(self._request, run.recipe, folder)
        trainer, busy_gpu = self._request.trainer, self._check_gpus(number, command)
        logged = LoggedSteps(run, trainer.pattern, self._known_figures)
        try:
            (folder / SCRATCH).mkdir(parents=True)
            for name, text in (files | {"command.txt": f"{command}\n"}).items():
                (folder / name).write_text(text, encoding="utf-8")
                if text.startswith("#!"):
                    (folder / name).chmod(0o755)
            job = RunningCommand(
                command, folder / LOG, run, logged, timeout_s, trainer.hang_s, checkpoint
            )
        except OSError as error:
            raise AutotuneError(
                f"Trial {number} cannot be started in {folder}: {error.strerror}."
            ) from error
        launched = Launched(command=str(command), log=str((folder / LOG).relative_to(self._sweep)))
        self._jobs[number] = _Running(job, logged, launched, busy_gpu)

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        """What happens to each trial, by its number, until one ends."""
        while self._jobs:
            for number, running in self._jobs.items():
                yield from ((number, step) for step in running.job.receive())
                if running.job.is_over:
                    outcome = self._outcome_of(running)
                    del self._jobs[number]
                    yield number, outcome
                    return
            time.sleep(POLL_S)

    def close(self) -> None:
        for running in self._jobs.values():
            running.job.stop()

    def _check_gpus(self, number: int, command: Command) -> str:
        if self._jobs:  # the sweep's own trials hold GPUs, and only the launcher knows which
            return ""
        busy_gpu = held_before_the_trial(self._request.problem.cluster, command.environment)
        if busy_gpu and self._note:
            self._note(
                f"{busy_gpu} Trial {number} may be slowed, and an OOM will not count against its recipe."
            )
        return busy_gpu

    def _outcome_of(self, running: _Running) -> Outcome:
        problem = self._request.problem
        outcome = running.job.land(problem)
        outcome = replace(
            outcome, launched=replace(running.launched, null_figures=running.logged.null_figures)
        )
        self._known_figures |= outcome.logged_figures
        if outcome.status != "oom" or outcome.of_host:
            return outcome
        busy_gpu = running.busy_gpu or held_at_the_oom(problem.cluster, outcome.traceback)
        if not busy_gpu:
            return outcome
        message = f"It ran out of memory on a GPU that is in use. {busy_gpu} Free it, or lower cluster.memory."
        return replace(outcome, status="failed", message=message, of_machine=True)
