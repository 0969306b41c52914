"""Write a trial's command, and read its outcome, with the sweep's own pools and no process."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from autotune.frameworks.megatron.arguments import ARGUMENT_BY_FIELD
from autotune.inputs.config.megatron_log import printed_arguments
from autotune.inputs.logs.steps import LoggedSteps
from autotune.schema.errors import BadInput
from autotune.schema.outcome import Fidelity, Launched, Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.run import Failure, Run
from autotune.schema.template import Command
from autotune.schema.units import counted
from autotune.storage.files import write_text
from autotune.tuning.handout.log import ToldLog
from autotune.tuning.handout.record import Handout
from autotune.tuning.loop.state import SweepState
from autotune.tuning.runners.attached.first_run import read_first_run
from autotune.tuning.runners.attached.runner import AttachedPool
from autotune.tuning.runners.attached.trial_command import trial_command
from autotune.tuning.runners.command.built_in import built_in_command, events_in, root_cause_first
from autotune.tuning.runners.command.pool import LOG, CommandPool, write_run_files
from autotune.tuning.runners.command.process import Process
from autotune.tuning.runners.command.running_command import RunningCommand
from autotune.tuning.runners.protocol import RunnerContext
from autotune.tuning.runners.ray.runner import FullRunner, LazyPool

ASSUMED_STATUS = 1  # for a run whose log has no exit status
# Megatron prints these as they were given. It may derive or rename the recipe's other fields.
CHECKED_IN_MEGATRON = ("tp", "cp", "pp", "ep", "micro_batch")


class Elsewhere(FullRunner):
    """This is the runner that the loop sees. It is never started, and offers no memory probe."""

    def __init__(self, request: Request) -> None:
        super().__init__(request, LazyPool(group_cluster=request.problem.cluster, max_groups=0))

    @property
    def probe_fidelities(self) -> tuple[Fidelity, ...]:
        return ()


class EndedProcess(Process):
    """This stands for a command that has run somewhere else."""

    def __init__(self, exit_status: int) -> None:
        self._exit_status = exit_status

    def has_exited(self) -> bool:
        return True

    def stop(self) -> int | None:
        return self._exit_status

    def pids_with_torch(self) -> list[int]:
        return []


class _SelfEndingPool(AttachedPool):
    """This pool's commands stop after a trial's steps, with no driver to stop them."""

    def _command(
        self, request: Request, number: int, recipe: Recipe, folder: Path
    ) -> tuple[Command, dict[str, str]]:
        return trial_command(request, self._stack, recipe, folder, ends_itself=True)


def write_run(sweep: SweepState, number: int, run: Run, folder: Path) -> Command:
    """Make a trial's folder with its files, and return its command."""
    if sweep.request.trainer.capabilities.runs_own_command:
        return _pool_of(sweep).write_run(number, run, folder)
    command, files = built_in_command(sweep.request, run, folder)
    write_run_files(folder, command, files)
    return command


def read_run(sweep: SweepState, run: Run, folder: Path, handout: Handout, log: ToldLog) -> Outcome:
    """Keep the log in the run's folder, and return its outcome. Raise BadInput if it has none."""
    _check_megatrons_arguments(run, handout, log)
    write_text(folder / LOG, log.output)

    def outcome_at(exit_status: int) -> Outcome:
        process = EndedProcess(exit_status)
        if sweep.request.trainer.capabilities.runs_own_command:
            return _commands_outcome(sweep, process, run, folder, handout)
        launched = Launched(command=handout.command, log=_within(sweep, folder / LOG))
        return replace(_built_in_outcome(sweep, process, run, folder, log), launched=launched)

    outcome = settled(outcome_at, log, run.steps)
    last_step = outcome.steps[-1].number if outcome.steps else 0
    if outcome.status == "ok" and last_step < run.steps and log.exit_status is None:
        sweep.observer.note(f"The log has {last_step} of trainer.steps={run.steps} steps.")
    elapsed_s = max(elapsed_in(log), sum(step.time_s for step in outcome.steps))
    return replace(outcome, device_s=run.problem.cluster.devices * elapsed_s)


def settled(outcome_at: Callable[[int], Outcome], log: ToldLog, steps: int) -> Outcome:
    """Return the outcome at the run's exit status, or at the one that a log without any implies.

    Raise BadInput if the run may still be going on.
    """
    if log.exit_status is not None:
        return outcome_at(log.exit_status)
    outcome = outcome_at(ASSUMED_STATUS)
    stopped_early = f"It exited with status {ASSUMED_STATUS}."
    if not outcome.message.startswith(stopped_early):  # Its steps or an OOM settle it.
        return outcome
    message = outcome.message.replace(stopped_early, "Its log gives no exit status.")
    crashed = replace(outcome, message=message)
    if outcome.of_machine:
        return crashed
    # The script marks the end of any run that is not killed, so a log that it began must have one.
    if log.started_at_s is None or log.is_said_to_have_ended:
        if log.shows_an_error:
            return crashed
        short = outcome_at(0)
        if short.status == "ok":
            return short
        if log.is_said_to_have_ended:
            return crashed
    raise BadInput(
        f"The log {log.name} shows {counted(len(outcome.steps), 'step')} of {steps}, and no end, "
        "so nothing is recorded. If the run is still going on, tell it later. If it was killed, "
        "add --ended."
    )


def elapsed_in(log: ToldLog) -> float:
    """Return the seconds between the marks in a log, or 0 if it lacks one."""
    if log.started_at_s is None or log.ended_at_s is None:
        return 0
    return log.ended_at_s - log.started_at_s


def _commands_outcome(
    sweep: SweepState, process: Process, run: Run, folder: Path, handout: Handout
) -> Outcome:
    pool = _pool_of(sweep)

    def collected(process: Process, run: Run, folder: Path) -> Outcome:
        followed = pool.follow(process, run, folder, handout.command, timeout_s=math.inf)
        followed.running.receive()
        return pool.collect(followed)

    # A hooked template's runs are compared with the first that went well, as in a sweep.
    if not sweep.request.trainer.capabilities.edits_command:
        first = next((trial for trial in sweep.study.trials if trial.outcome.observed), None)
        if first and first.outcome.log and (sweep.folder / first.outcome.log).is_file():
            its_folder = (sweep.folder / first.outcome.log).parent
            collected(EndedProcess(0), sweep.request.run(first.recipe), its_folder)
    return collected(process, run, folder)


def _built_in_outcome(
    sweep: SweepState, process: Process, run: Run, folder: Path, log: ToldLog
) -> Outcome:
    events = root_cause_first(events_in(log.text))
    outcome = Outcome.from_events(run, events)
    if len(outcome.steps) == run.steps or any(isinstance(event, Failure) for event in events):
        return outcome
    # The ranks died without a word, so the log is read as any command's.
    logged = LoggedSteps(run, pattern=None)
    running = RunningCommand(process, folder / LOG, run, logged, math.inf, math.inf, None)
    of_the_log = running.collect(sweep.request.problem_of(run.problem.model))
    return replace(of_the_log, steps=of_the_log.steps or outcome.steps)


def _pool_of(sweep: SweepState) -> CommandPool:
    request = sweep.request
    earlier = [trial.outcome for trial in sweep.study.trials]
    if not request.trainer.capabilities.edits_command:
        return CommandPool(request, sweep.folder, sweep.observer.note, earlier)
    context = RunnerContext(
        folder=sweep.folder,
        observer=sweep.observer,
        exit_stack=sweep.exit_stack,
        max_concurrency=1,
        earlier_outcomes=earlier,
        limit_timeout=sweep.limit_timeout,
    )
    first_run = read_first_run(sweep.folder) if request.setup else None
    return _SelfEndingPool(request, context, [], first_run[1] if first_run else None)


def _check_megatrons_arguments(run: Run, handout: Handout, log: ToldLog) -> None:
    """Raise BadInput if a log with no mark prints the arguments of another recipe."""
    arguments = printed_arguments(log.text) if log.started_at_s is None else {}
    for field in CHECKED_IN_MEGATRON:
        printed, asked = arguments.get(ARGUMENT_BY_FIELD[field]), getattr(run.recipe, field)
        if printed not in (None, asked):
            raise BadInput(
                f"The log {log.name} is of another recipe, so nothing is recorded: it ran with "
                f"{field}={printed}, and trial {handout.number} has {field}={asked}."
            )


def _within(sweep: SweepState, path: Path) -> str:
    return str(path.relative_to(sweep.folder))
