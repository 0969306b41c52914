"""The command pool keeps track of the user's commands while they run."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from autotune.inputs.commands.outputs import output_folders
from autotune.inputs.config.command import fields_passed_on
from autotune.inputs.logs.steps import LoggedSteps
from autotune.inputs.source_files import source_files
from autotune.schema.errors import AutotuneError
from autotune.schema.outcome import Launched, Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.run import PruningPoint, Run, Step
from autotune.schema.sweep_files import SCRATCH
from autotune.schema.template import Command, Template
from autotune.tuning.runners.command.busy_gpus import held_at_the_oom, held_before_the_trial
from autotune.tuning.runners.command.process import LocalProcess, Process
from autotune.tuning.runners.command.running_command import RunningCommand
from autotune.tuning.runners.command.trial_command import trial_command
from autotune.tuning.runners.hook.checks import Expectation, Reference
from autotune.tuning.runners.hook.files import copy_hook, hooked
from autotune.tuning.runners.hook.running import HookedCommand
from autotune.tuning.runners.trial_folders import new_folder

LOG = "log.txt"
POLL_S = 0.05
UNSEEN_IN_TEMPLATES = ("fused_loss", "fused_norm", "master_weights", "optimizer")


@dataclass(frozen=True)
class FollowedRun:
    """This is a run whose command has been started, with all that its outcome needs."""

    recipe: Recipe
    is_probe: bool
    running: RunningCommand
    logged: LoggedSteps
    launched: Launched
    busy_gpu: str = ""  # what held its GPUs as it started, if anything


class CommandPool:
    """The pool gives each run a new folder, so that none finds the checkpoint of another."""

    needs_hook = False
    """Whether a hooked command fails if no rank reports. Otherwise its log is read."""

    def __init__(
        self,
        request: Request,
        sweep: Path,
        note: Callable[[str], None] | None = None,
        earlier: Iterable[Outcome] = (),
    ) -> None:
        """`sweep` is the sweep's folder, and `earlier` has the outcomes of its stored trials."""
        self._request = request
        self._sweep = sweep
        self._note = note
        self._running: dict[int, FollowedRun] = {}
        self._known_figures = {name for outcome in earlier for name in outcome.logged_figures}
        self._reference: Reference | None = None

    @property
    def has_idle_workers(self) -> bool:
        """Whether `search.concurrency` allows another command."""
        return len(self._running) < (self._request.search.concurrency or 1)

    def submit(
        self,
        number: int,
        run: Run,
        timeout_s: float,
        pruning_point: PruningPoint | None = None,
        *,
        is_probe: bool = False,
    ) -> None:
        """Write the trial's files and start its command.

        A memory probe has the batch and the steps of its own run, so it compares with no other.
        """
        folder = new_folder(self._sweep, number)
        command = self.write_run(number, run, folder, is_probe=is_probe)
        busy_gpu = self._check_gpus(number, command)
        process = self._start(number, command, folder / LOG)
        followed = self.follow(
            process, run, folder, command, timeout_s, pruning_point, is_probe=is_probe
        )
        self._running[number] = replace(followed, busy_gpu=busy_gpu)

    def write_run(self, number: int, run: Run, folder: Path, *, is_probe: bool = False) -> Command:
        """Make a run's folder with its files, and return its command. Nothing is started."""
        request = _with_the_steps_of(run, self._request) if is_probe else self._request
        command, files = self._command(request, number, run.recipe, folder)
        write_run_files(folder, command, files)
        return command

    def follow(
        self,
        process: Process,
        run: Run,
        folder: Path,
        command: Command | str,
        timeout_s: float,
        pruning_point: PruningPoint | None = None,
        *,
        is_probe: bool = False,
    ) -> FollowedRun:
        """Begin to read the log and the reports in a run's folder. Its clock starts now."""
        request = _with_the_steps_of(run, self._request) if is_probe else self._request
        trainer = request.trainer
        logged = LoggedSteps(run, trainer.pattern, self._known_figures)
        watch = (process, folder / LOG, run, logged, timeout_s, trainer.hang_s, pruning_point)
        fields = self._hooked_fields(run.recipe)
        if fields is None:
            running = RunningCommand(*watch)
        else:
            expected = Expectation(
                problem=request.problem,
                recipe=run.recipe,
                fields=fields,
                reference=None if is_probe else self._reference,
            )
            running = HookedCommand(*watch, expected=expected, needs_hook=self.needs_hook)
        launched = Launched(command=str(command), log=str((folder / LOG).relative_to(self._sweep)))
        return FollowedRun(run.recipe, is_probe, running, logged, launched)

    def updates(self) -> Iterator[tuple[int, Step | Outcome]]:
        """Yield what happens to each trial, with its number, until one ends."""
        while self._running:
            for number, trial in self._running.items():
                for step in trial.running.receive():
                    yield number, step
                if trial.running.is_over:
                    outcome = self.collect(trial)
                    del self._running[number]
                    yield number, outcome
                    return
            time.sleep(POLL_S)

    def close(self) -> None:
        """Stop every command that is still running."""
        for trial in self._running.values():
            trial.running.stop()

    def _command(
        self, request: Request, number: int, recipe: Recipe, folder: Path
    ) -> tuple[Command, dict[str, str]]:
        """Return a run's command, and the files that it expects in its folder."""
        command, files = trial_command(request, recipe, folder)
        if self._hooked_fields(recipe) is None:
            return command, files
        outputs = output_folders(command.words, source_files(request))
        command, hook_files = hooked(
            command,
            copy_hook(self._sweep),
            folder,
            steps=request.trainer.steps,
            times_any_loop=False,
            output_folders=outputs,
        )
        return command, files | hook_files

    def _start(self, number: int, command: Command, log: Path) -> Process:
        return LocalProcess(command, log)

    def _hooked_fields(self, recipe: Recipe) -> list[str] | None:
        """Return the fields that the hook must find in force, or None if there is no hook.

        A template has the hook if it is said to run the Hugging Face Trainer.
        """
        request = self._request
        if request.problem.framework.target != "transformers":
            return None
        template = Template(request.trainer.command or "")
        passed = fields_passed_on(template, request.problem, request.extra_axes)
        # A script may do what these ask in a way that the hook cannot see.
        return list(passed - set(UNSEEN_IN_TEMPLATES))

    def _check_gpus(self, number: int, command: Command) -> str:
        """Tell the user of another program that holds the trial's GPUs, and return those words."""
        if self._running:  # the sweep's own trials hold GPUs, and only the launcher knows which
            return ""
        busy_gpu = held_before_the_trial(self._request.problem.cluster, command.environment)
        if busy_gpu and self._note:
            self._note(
                f"{busy_gpu} Trial {number} may be slowed, "
                "and an OOM will not count against its recipe."
            )
        return busy_gpu

    def collect(self, trial: FollowedRun) -> Outcome:
        """Return an ended trial's outcome. An OOM on a busy GPU is an infrastructure failure."""
        problem = self._request.problem
        outcome = trial.running.collect(problem)
        if not trial.is_probe:
            self._keep_as_reference(trial)
        launched = replace(trial.launched, null_figures=trial.logged.null_figures)
        outcome = replace(outcome, launched=launched)
        self._known_figures |= outcome.logged_figures
        if outcome.status != "oom" or outcome.of_host:
            return outcome
        busy_gpu = trial.busy_gpu or held_at_the_oom(problem.cluster, outcome.traceback)
        if not busy_gpu:
            return outcome
        message = (
            f"It ran out of memory on a GPU that is in use. {busy_gpu} "
            "Free it, or lower cluster.memory."
        )
        return replace(outcome, status="failed", message=message, of_machine=True)

    def _keep_as_reference(self, trial: FollowedRun) -> None:
        """Compare later runs with this one, if it is the first that the hook saw train well."""
        if self._reference is None and isinstance(trial.running, HookedCommand):
            reports = trial.running.reports
            if reports.setup and reports.end:
                self._reference = Reference(
                    recipe=trial.recipe, setup=reports.setup, steps=reports.steps
                )


def _with_the_steps_of(run: Run, request: Request) -> Request:
    """Return the request whose trials have the run's global batch and its number of steps."""
    return replace(
        request,
        problem=replace(request.problem, job=run.problem.job),
        trainer=replace(request.trainer, steps=run.steps, warmup_steps=run.warmup_steps),
    )


def write_run_files(folder: Path, command: Command, files: Mapping[str, str]) -> None:
    """Make a run's folder, with its scratch folder and these files. Scripts become executable."""
    try:
        (folder / SCRATCH).mkdir(parents=True)
        for name, text in {**files, "command.txt": f"{command}\n", LOG: ""}.items():
            (folder / name).write_text(text, encoding="utf-8")
            if text.startswith("#!"):
                (folder / name).chmod(0o755)
    except OSError as error:
        raise AutotuneError(f"A trial cannot be started in {folder}: {error.strerror}.") from error
