"""`autotune train` runs one recipe as a full trial does, for as many steps as asked."""

from dataclasses import replace

import numpy as np

from autotune.inputs.config.launcher import refuse_a_queue
from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.tuning.mixed_clusters import check_trials_on_pools
from autotune.tuning.preflight import find_candidates
from autotune.tuning.runners.deadlines import deadline_s
from autotune.tuning.runners.devices import worker_group_limit
from autotune.tuning.runners.protocol import wait_for_outcome
from autotune.tuning.runners.ray.runner import FullRunner
from autotune.tuning.runners.ray.start import warm_pool


def train(request: Request, observer: Observer | None = None) -> tuple[Run, Outcome]:
    """Train the request's recipe, and return the run with its outcome."""
    observer = observer or Observer()
    run, prediction = choose_run(request, observer)
    refuse_a_queue(request.launcher, "train")
    check_trials_on_pools(request)
    worker_group_limit(request)  # it raises if the devices are not here
    timeout_s = deadline_s(request.trainer, FullRunner.startup, run.recipe, prediction.step_time_s)
    observer.status("Starting the workers.")
    with warm_pool(request, worker_groups=1) as pool:
        observer.trial_started(0, run.recipe.label, run, prediction)
        pool.submit(0, run, timeout_s)
        number, outcome = wait_for_outcome(pool.updates(), observer)
        observer.trial_finished(number, outcome)
    return run, outcome


def choose_run(request: Request, observer: Observer | None = None) -> tuple[Run, Prediction]:
    """Return the run to train. A field that is left open has its simplest value that should fit."""
    _check_trainer(request)
    candidates = find_candidates(replace(request, baseline=None), observer or Observer())
    forecast = candidates.surrogate.forecast()
    likely = np.flatnonzero(forecast.fit_probability >= max(0.5, request.search.likely_to_fit))
    row = candidates.simplest(likely if len(likely) else np.arange(len(candidates)))
    assert row is not None
    chosen = candidates.at(row, forecast)
    return request.run(chosen.recipe), chosen.prediction


def _check_trainer(request: Request) -> None:
    """Raise BadInput unless the request is for the whole job in one of our own trainers."""
    trainer, framework = request.trainer, request.problem.framework
    if not trainer.capabilities.runs_whole_job:
        raise BadInput(
            f"trainer={trainer.kind} trains nothing. "
            "`autotune sweep` takes it, also for one recipe."
        )
    if trainer.capabilities.runs_own_command:
        raise BadInput(
            f"`autotune train` runs the built-in trainer, not trainer={trainer.kind}. "
            "Each trial's own command is in the sweep's folder, as trials/NN/command.txt."
        )
    if request.stand_in:
        raise BadInput(
            f"`autotune train` runs the built-in trainer, not framework={framework.name}. "
            "`autotune export` writes a launch."
        )
