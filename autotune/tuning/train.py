"""Train one recipe for as many steps as asked."""

from dataclasses import replace

import numpy as np

from autotune.schema.errors import BadInput
from autotune.schema.observer import Observer
from autotune.schema.outcome import Outcome, Prediction
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.tuning.preflight import deadline_s, find_candidates, worker_group_limit
from autotune.tuning.runners.ray.start import warm_pool


def choose_run(request: Request, observer: Observer | None = None) -> tuple[Run, Prediction]:
    """The recipe to train. A field that the request leaves open takes its plainest value that should fit."""
    if request.trainer.is_proxy:
        raise BadInput(
            f"trainer={request.trainer.kind} trains nothing. `autotune sweep` takes it, also for one recipe."
        )
    if request.trainer.is_command:
        raise BadInput(
            "`autotune train` runs the built-in trainer, not trainer=command. Each trial's own command is in the "
            "sweep's folder, as trials/NN/command.txt."
        )
    if not request.is_native:
        what = f"framework={request.problem.framework.name}"
        raise BadInput(
            f"`autotune train` runs the built-in trainer, not {what}. `autotune export` writes a launch."
        )
    candidates = find_candidates(replace(request, baseline=None), observer or Observer())
    forecast = candidates.belief.forecast()
    likely = np.flatnonzero(forecast.fit_probability >= max(0.5, request.search.likely_to_fit))
    row = candidates.plainest(likely if len(likely) else np.arange(len(candidates)))
    assert row is not None
    chosen = candidates.at(row, forecast)
    return request.run(chosen.recipe), chosen.prediction


def train(request: Request, observer: Observer | None = None) -> tuple[Run, Outcome]:
    observer = observer or Observer()
    run, prediction = choose_run(request, observer)
    worker_groups = min(1, worker_group_limit(request))
    observer.status("Starting the workers.")
    with warm_pool(request, worker_groups) as pool:
        observer.trial_started(0, run.recipe.label, run, prediction)
        pool.submit(0, run, deadline_s(request, prediction, run.recipe))
        for number, update in pool.updates():
            if isinstance(update, Outcome):
                observer.trial_finished(number, update)
                return run, update
            observer.step_finished(number, update)
    raise AssertionError("a trial's updates end with its outcome")
