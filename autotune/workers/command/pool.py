"""Takes the place of Ray's pool. Each run has a new folder, so none finds a checkpoint of another."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from autotune.export.command import SCRATCH, trial_command
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.outcome import Launched, Outcome
from autotune.schema.request import Request
from autotune.schema.run import Checkpoint, Run, Step
from autotune.schema.template import Command
from autotune.workers.command.job import Job

TRIALS, LOG = "trials", "log.txt"
POLL_S = 0.05


def new_folder(sweep: Path, number: int) -> Path:
    """A finalist's repeats are 03-2, 03-3 and so on."""
    names = (f"{number:02}" + f"-{run}" * (run > 1) for run in count(1))
    return next(folder for name in names if not (folder := sweep / TRIALS / name).exists())


def check_program(command: Command) -> None:
    if not shutil.which(program := command.words[0], path=command.environment.get("PATH")):
        way_out = "Name its interpreter first, such as {python} or bash" if Path(program).is_file() else "Give its path"
        raise BadInput(f"trainer.command starts with {program}, which is not a program here. {way_out}.")


class CommandPool:
    def __init__(self, request: Request, sweep: Path) -> None:
        self._request, self._sweep = request, sweep
        self._jobs: dict[int, tuple[Job, Launched]] = {}

    @property
    def has_idle_gang(self) -> bool:
        return len(self._jobs) < (self._request.search.concurrency or 1)

    def submit(self, number: int, run: Run, timeout_s: float, checkpoint: Checkpoint | None = None) -> None:
        folder = new_folder(self._sweep, number)
        command, files = trial_command(self._request, run.recipe, folder)
        try:
            (folder / SCRATCH).mkdir(parents=True)
            for name, text in (files | {"command.txt": f"{command}\n"}).items():
                (folder / name).write_text(text, encoding="utf-8")
                if text.startswith("#!"):
                    (folder / name).chmod(0o755)
            job = Job(command, folder / LOG, run, self._request.trainer.pattern, timeout_s, checkpoint)
        except OSError as error:
            raise AutotuneError(f"Trial {number} cannot be started in {folder}: {error.strerror}.") from error
        self._jobs[number] = job, Launched(command=str(command), log=str((folder / LOG).relative_to(self._sweep)))

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        """What happens to each trial, by its number, until one ends."""
        while self._jobs:
            for number, (job, launched) in self._jobs.items():
                yield from ((number, step) for step in job.receive())
                if job.is_over:
                    outcome = job.land(self._request.problem)
                    del self._jobs[number]
                    yield number, replace(outcome, launched=launched)
                    return
            time.sleep(POLL_S)

    def close(self) -> None:
        for job, _ in self._jobs.values():
            job.stop()
