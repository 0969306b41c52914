"""The first run is the user's command as it is. It shows what is trained, and is the baseline."""

import math
import os
import shutil
import statistics
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from autotune.inputs.commands.draft import Draft
from autotune.inputs.commands.launchers import VISIBLE_GPUS_VARIABLES
from autotune.inputs.commands.outputs import output_folders
from autotune.inputs.commands.words import UserCommand
from autotune.inputs.logs.steps import LoggedSteps
from autotune.inputs.source_files import source_files
from autotune.schema.errors import AutotuneError
from autotune.schema.observer import Observer
from autotune.schema.recipe import SIMPLEST
from autotune.schema.reports import Setup
from autotune.schema.request import Request
from autotune.schema.run import Failure, Run
from autotune.schema.sweep_files import FIRST_RUN, HOOK
from autotune.storage.files import write_text
from autotune.tuning.runners.attached.trial_command import runnable
from autotune.tuning.runners.attached.workers import command_workers
from autotune.tuning.runners.command.pool import LOG, POLL_S, write_run_files
from autotune.tuning.runners.command.process import LocalProcess, Process
from autotune.tuning.runners.command.runner import check_program
from autotune.tuning.runners.hook.figures import data_wait_share, timed_steps
from autotune.tuning.runners.hook.files import copy_hook, hooked
from autotune.tuning.runners.hook.reports import RunReports
from autotune.tuning.runners.hook.running import HookedCommand

RECORD = "outcome.json"
UNFINISHED = f"{FIRST_RUN}.new"
"""A first run has this folder until it has gone well, so that an earlier one is not lost."""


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
    folder = sweep / UNFINISHED
    for left_over in (folder, sweep / HOOK):
        shutil.rmtree(left_over, ignore_errors=True)
    as_it_is = runnable(Draft(command, folder))
    if request.ray.address is None:
        check_program(as_it_is, "The command")
    launch, files = hooked(
        as_it_is,
        copy_hook(sweep),
        folder,
        steps=request.trainer.steps,
        times_any_loop=True,
        output_folders=output_folders(command.words, source_files(request)),
    )
    write_run_files(folder, launch, files)
    observer.status(f"Running your command as it is, for {request.trainer.steps} steps.")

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
        running = _watch(process, request, folder)
        failure = running.end()

    if failure and failure.status != "oom":
        raise AutotuneError(
            f"Your command, run as it is, failed. {failure.message}\nIts log is {folder / LOG}."
        )
    record = FirstRun(
        command=str(as_it_is),
        elapsed_s=running.elapsed_s,
        out_of_memory=failure,
        given_gpus=given_gpus,
    )
    write_text(folder / RECORD, _RECORD.dump_json(record, indent=2).decode())
    return folder


def read_first_run(sweep: Path) -> tuple[FirstRun, RunReports] | None:
    """Return the sweep's stored first run, or None if it has none that can be read."""
    reports = RunReports(sweep / FIRST_RUN)
    try:
        record = _RECORD.validate_json((sweep / FIRST_RUN / RECORD).read_bytes())
        reports.read()
    except (OSError, ValueError, ValidationError):
        return None
    return record, reports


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


def _watch(process: Process, request: Request, folder: Path) -> HookedCommand:
    """Wait until the command is over. Nothing predicts its time, so only a hang ends it early."""
    run, trainer = request.run(SIMPLEST), request.trainer
    running = HookedCommand(
        process,
        folder / LOG,
        run,
        LoggedSteps(run, trainer.pattern),
        trainer.timeout_s or math.inf,
        trainer.hang_s,
        pruning_point=None,
        expected=None,
        needs_hook=True,
    )
    while True:
        running.receive()
        if running.is_over:
            return running
        time.sleep(POLL_S)
