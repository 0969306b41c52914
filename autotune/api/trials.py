"""These commands run trials, or hand them out.

Each imports its machinery when it is called, since a plan has no use for Optuna or the runners.
"""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Literal, overload

from autotune.api.settings import AnyPath, Settings, optional_path, words_alone, words_and_command
from autotune.schema.handouts import Asked, Told
from autotune.schema.observer import Observer
from autotune.schema.result import SweepResult
from autotune.schema.run import Run
from autotune.schema.trained import Trained

if TYPE_CHECKING:
    from autotune.tuning.calibrate import Calibrated
    from autotune.tuning.dry_run import DryRun


@overload
def sweep(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    dry_run: Literal[False] = False,
    **named: object,
) -> SweepResult: ...


@overload
def sweep(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    dry_run: Literal[True],
    **named: object,
) -> "DryRun": ...


def sweep(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    dry_run: bool = False,
    **named: object,
) -> "SweepResult | DryRun":
    """Search for the fastest recipe with real trials, or resume such a search.

    The words after a "--" are the user's own training command, as on the command line. A dry run
    returns the first trials and their cost, and runs nothing.

    Ctrl-C returns the trials so far, and the result's `best` is None if none finished. BadInput
    and NothingFits are raised before any trial.
    """
    from autotune.display.report.sweep import write_sweep_report
    from autotune.tuning import dry_run as dry_runs
    from autotune.tuning.command_request import load_sweep_request
    from autotune.tuning.sweep import sweep

    started_s = time.monotonic()
    words, command = words_and_command(settings, named)
    request = load_sweep_request(
        words, command, optional_path(config_dir), observer or Observer(), may_run=not dry_run
    )
    if dry_run:
        return dry_runs.dry_run(request, observer)
    return sweep(request, observer, write_sweep_report, started_s)


def ask(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    **named: object,
) -> Asked:
    """Hand out the next trial of the sweep with these settings, and run nothing.

    >>> asked = ask("model=llama3-8b", "cluster=h100")
    >>> asked.number, asked.command
    """
    from autotune.display.report.sweep import write_sweep_report
    from autotune.tuning.handout.ask import ask

    words, command = words_and_command(settings, named)
    return ask(
        words, command, optional_path(config_dir), observer or Observer(), write_sweep_report
    )


def tell(
    sweep: AnyPath,
    number: int,
    log: AnyPath,
    *,
    ended: bool = False,
    observer: Observer | None = None,
) -> Told:
    """Record a trial that `ask` handed out, from the file that holds its output.

    `ended` says that the run is over, though its log does not show that. BadInput leaves the trial
    open. While this runs, the process's working folder is the one in which the trial was asked for.
    """
    from autotune.display.report.sweep import write_sweep_report
    from autotune.tuning.handout.tell import tell

    observer = observer or Observer()
    return tell(Path(sweep), number, os.fspath(log), observer, write_sweep_report, has_ended=ended)


@overload
def train(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    write: None = None,
    **named: object,
) -> Trained: ...


@overload
def train(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    write: AnyPath,
    **named: object,
) -> Run: ...


def train(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    write: AnyPath | None = None,
    **named: object,
) -> Trained | Run:
    """Train one recipe. A run that fails is returned too, and its outcome says why.

    With `write`, nothing is trained: the run is written to that file, for torchrun, and returned.

    >>> train("sweeps/mine", "trainer.steps=100").outcome.figures
    """
    from autotune.tuning.requests import load_train_request

    request = load_train_request(words_alone(settings, named), optional_path(config_dir))

    from autotune.tuning.run_file import write_run_file
    from autotune.tuning.train import train

    if write is not None:
        return write_run_file(request, Path(write), observer or Observer())
    return Trained(*train(request, observer))


def calibrate(
    *settings: Settings,
    config_dir: AnyPath | None = None,
    observer: Observer | None = None,
    quick: bool = False,
    **named: object,
) -> "Calibrated":
    """Measure this cluster's kernels and links, and write a cluster config.

    >>> plan(model="llama3-8b", cluster=calibrate(out="ours.yaml").out)
    """
    from autotune.tuning.requests import load_calibration_request

    request = load_calibration_request(words_alone(settings, named), optional_path(config_dir))

    from autotune.tuning.calibrate import calibrate

    return calibrate(request, observer, quick=quick)
