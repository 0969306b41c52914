"""The first run is the user's command as it is. It shows what is trained, and is the baseline."""

import math
import os
import shutil
import statistics
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import VISIBLE_GPUS_VARIABLES, launched_ranks, picked_gpus
from autotune.inputs.commands.outputs import output_folders
from autotune.inputs.commands.words import UserCommand
from autotune.inputs.logs.steps import LoggedSteps
from autotune.inputs.source_files import source_files
from autotune.schema.errors import AutotuneError
from autotune.schema.observer import Observer
from autotune.schema.outcome import Launched, Outcome
from autotune.schema.recipe import SIMPLEST
from autotune.schema.reports import Setup
from autotune.schema.request import Request
from autotune.schema.run import Failure, Run
from autotune.schema.sweep_files import FIRST_RUN, HOOK, UNFINISHED_FIRST_RUN
from autotune.schema.template import Command
from autotune.storage.files import write_text
from autotune.storage.lost_time import record_lost_time
from autotune.tuning.runners.attached.trial_command import runnable
from autotune.tuning.runners.attached.workers import command_workers
from autotune.tuning.runners.command.pool import LOG, POLL_S, write_run_files
from autotune.tuning.runners.command.process import LocalProcess, Process
from autotune.tuning.runners.command.runner import check_program
from autotune.tuning.runners.deadlines import first_run_allowance_s
from autotune.tuning.runners.hook.checks import Expectation
from autotune.tuning.runners.hook.figures import data_wait_share, outcome_of, timed_steps
from autotune.tuning.runners.hook.files import copy_hook, hooked
from autotune.tuning.runners.hook.reports import RunReports
from autotune.tuning.runners.hook.running import HookedCommand
from autotune.tuning.runners.slurm.first_run import first_run_as_a_job

RECORD = "outcome.json"


@dataclass(frozen=True, kw_only=True)
class FirstRun:
    """This is how the first run ended. It is stored beside its ranks' reports."""

    command: str
    elapsed_s: float
    out_of_memory: Failure | None
    given_gpus: tuple[str | None, ...]
    """The variables that named the GPUs as it was started."""


_RECORD = TypeAdapter(FirstRun)


def run_first(request: Request, command: UserCommand, sweep: Path, observer: Observer) -> Path:
    """Run the command, and return the run's folder. Any failure but an OOM is an AutotuneError."""
    folder = sweep / UNFINISHED_FIRST_RUN
    if request.runs_here:
        check_program(runnable(Draft(command, folder)), "The command")
    observer.status(f"Running your command as it is, for {request.trainer.steps} steps.")

    def write_files() -> Command:
        for left_over in (folder, sweep / HOOK):
            shutil.rmtree(left_over, ignore_errors=True)
        return write_first_run(request, command, sweep, folder)

    given_gpus: tuple[str | None, ...] = ()
    if request.launcher.is_queued:
        follow = partial(follow_first_run, request=request, folder=folder)
        failure, elapsed_s = first_run_as_a_job(request, folder, observer, write_files, follow)
    else:
        # Only this run will show its devices, so those that the command names are counted.
        devices = launched_ranks(command).total or picked_gpus(command) or 1
        allowed_s = first_run_allowance_s(request, sweep, devices)
        timeout_s = min(request.trainer.timeout_s or math.inf, allowed_s)
        failure, elapsed_s, given_gpus = _run_at_once(request, write_files(), folder, timeout_s)
        if failure and failure.status != "oom" and request.search.gpu_hours:
            record_lost_time(sweep, f"first-run-{uuid.uuid4().hex[:12]}", devices * elapsed_s)
            if elapsed_s >= allowed_s:
                message = f"It used up search.gpu_hours={request.search.gpu_hours:g}. Raise that."
                failure = replace(failure, message=message)
    save_first_run(folder, command, elapsed_s, failure, given_gpus)
    return folder


def save_first_run(
    folder: Path,
    command: UserCommand,
    elapsed_s: float,
    failure: Failure | None,
    given_gpus: tuple[str | None, ...],
) -> None:
    """Store how the run in this folder ended. Any failure but an OOM is an AutotuneError."""
    if failure and failure.status != "oom":
        raise AutotuneError(
            f"Your command, run as it is, failed. {failure.message}\nIts log is {folder / LOG}."
        )
    record = FirstRun(
        command=str(runnable(Draft(command, folder))),
        elapsed_s=elapsed_s,
        out_of_memory=failure,
        given_gpus=given_gpus,
    )
    write_text(folder / RECORD, _RECORD.dump_json(record, indent=2).decode())


def write_first_run(request: Request, command: UserCommand, sweep: Path, folder: Path) -> Command:
    """Make the first run's folder, and return the command with the hook in it."""
    launch, files = hooked(
        runnable(Draft(command, folder)),
        copy_hook(sweep),
        folder,
        steps=request.trainer.steps,
        times_any_loop=True,
        output_folders=output_folders(command.words, source_files(request)),
    )
    write_run_files(folder, launch, files)
    return launch


def read_first_run(sweep: Path) -> tuple[FirstRun, RunReports] | None:
    """Return the sweep's stored first run, or None if it has none that can be read."""
    reports = RunReports(sweep / FIRST_RUN)
    try:
        record = _RECORD.validate_json((sweep / FIRST_RUN / RECORD).read_bytes())
        reports.read()
    except (OSError, ValueError, ValidationError):
        return None
    return record, reports


def first_outcome(request: Request, run: Run, record: FirstRun, reports: RunReports) -> Outcome:
    """Return the first run's outcome, as that of the baseline's trial."""
    problem = request.problem
    expected = Expectation(problem=problem, recipe=run.recipe, fields=())
    return replace(
        outcome_of(run, reports, expected, record.out_of_memory),
        device_s=problem.cluster.devices * record.elapsed_s,
        launched=Launched(command=record.command, log=f"{FIRST_RUN}/{LOG}"),
    )


def setup_of(record: FirstRun, reports: RunReports, run: Run) -> Setup | None:
    """Return the first run's set-up with what its steps showed, or None if it died before that."""
    setup, steps = reports.setup, reports.steps
    if setup is None:
        return None
    setup = replace(setup, ran_out_of_memory=record.out_of_memory is not None)
    if not steps:
        return setup
    ordinary = timed_steps(run, steps) or steps
    examples = statistics.median_high(step.examples for step in ordinary)
    padded = statistics.fmean(step.padded for step in ordinary)
    return replace(
        setup,
        data_wait_share=data_wait_share(ordinary),
        examples_per_step=examples or None,
        tokens_per_example=max(1, round(padded / max(1, examples))),
        gpus_per_rank=max(step.gpus_used for step in steps),
        peak_bytes=max(step.peak_bytes for step in [*steps, reports.end or steps[-1]]),
    )


def _run_at_once(
    request: Request, launch: Command, folder: Path, timeout_s: float
) -> tuple[Failure | None, float, tuple[str | None, ...]]:
    """Run the command here or on Ray. Return any failure, its seconds and its GPUs' variables."""
    with ExitStack() as exit_stack:
        process: Process
        if request.ray.address is None:
            given_gpus = tuple(os.environ.get(name) for name in VISIBLE_GPUS_VARIABLES)
            process = LocalProcess(launch, folder / LOG)
        else:
            starting = command_workers(request.ray, request.problem.cluster, None, most=1)
            [worker] = exit_stack.enter_context(starting)
            given_gpus = worker.visible_gpus()
            process = worker.start(launch, folder / LOG)
        exit_stack.callback(process.stop)
        running = follow_first_run(process, request, folder, timeout_s)
        running.receive()
        while not running.is_over:
            time.sleep(POLL_S)
            running.receive()
        return running.end(), running.elapsed_s, given_gpus


def follow_first_run(
    process: Process, request: Request, folder: Path, timeout_s: float | None = None
) -> HookedCommand:
    """Begin to read the run's output. Nothing predicts its time, so it has no default deadline."""
    run, trainer = request.run(SIMPLEST), request.trainer
    return HookedCommand(
        process,
        folder / LOG,
        run,
        LoggedSteps(run, trainer.pattern),
        timeout_s or trainer.timeout_s or math.inf,
        trainer.hang_s,
        pruning_point=None,
        expected=None,
        needs_hook=True,
    )
