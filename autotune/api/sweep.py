"""The main job: search with real trials, keep the record, and name the winner."""

from contextlib import ExitStack
from typing import TYPE_CHECKING

from autotune.api.observer import Observer
from autotune.api.preflight import count_fitting, deadline_s, gang_limit, price_space
from autotune.results.folder import Folder, open_folder
from autotune.results.mirror import Mirror
from autotune.schema.outcome import Outcome, Prediction, with_the_same_peak
from autotune.schema.recipe import Recipe
from autotune.schema.request import Request
from autotune.schema.result import StopReason, SweepResult
from autotune.schema.units import counted
from autotune.search.sampler import PriorSampler
from autotune.search.study import Study, open_study
from autotune.workers.start import warm_pool

if TYPE_CHECKING:
    from autotune.workers.pool import Pool


def sweep(request: Request, observer: Observer | None = None) -> SweepResult:
    """Run a sweep, or resume it. An interrupt ends it early, with the trials so far."""
    observer = observer or Observer()
    predictions = price_space(request, observer)
    fitting = count_fitting(request, predictions)
    gangs = min(gang_limit(request), fitting)
    observer.status(f"{counted(len(predictions), 'legal recipe')}, {fitting:,} worth a trial by predicted memory.")

    sampler = PriorSampler(request.problem, predictions, request.search.min_fit_probability)
    with open_folder(request) as folder, open_study(folder.study_path, sampler, request.search.trials) as study:
        if study.trials:
            observer.status(f"Resuming {folder.path}, which has {counted(len(study.trials), 'trial')}.")
        mirror = Mirror(request, folder, observer.note)
        stop_reason: StopReason = "error"
        # Ray is stopped only after the results are saved: if it was signalled too, it may take this process with it.
        with ExitStack() as workers:
            try:
                if study.wants_a_trial:
                    observer.status("Starting the workers.")
                    mirror.log_trials(study.trials)  # MLflow is slow to open, so do it before anything is being timed
                    pool = workers.enter_context(warm_pool(request, min(gangs, study.trials_left)))
                    _run_trials(request, predictions, study, mirror, pool, observer)
                stop_reason = "exhausted" if study.trials_left else "trials"
            except KeyboardInterrupt:
                stop_reason = "interrupted"
                observer.status("Interrupted. Saving the trials so far.")
            finally:
                result = _save(request, folder, study, mirror, stop_reason)
    return result


def _run_trials(
    request: Request,
    predictions: dict[Recipe, Prediction],
    study: Study,
    mirror: Mirror,
    pool: "Pool",
    observer: Observer,
) -> None:
    running: dict[int, Recipe] = {}
    while True:
        while pool.has_idle_gang and study.wants_a_trial:
            number, recipe = study.ask()
            run, running[number] = request.run(recipe), recipe
            observer.trial_started(number, run, predictions[recipe])
            pool.submit(number, run, deadline_s(request, predictions[recipe]))
        if not pool.busy:
            return
        for number, update in pool.updates():
            if isinstance(update, Outcome):
                recipe = running.pop(number)
                outcome = with_the_same_peak(update, recipe, study.trials)
                study.tell(number, predictions[recipe], outcome)
                observer.trial_finished(number, outcome)
                mirror.log_trials(study.trials)
            else:
                observer.step_finished(number, update)


def _save(request: Request, folder: Folder, study: Study, mirror: Mirror, stop_reason: StopReason) -> SweepResult:
    trials = tuple(sorted(study.trials, key=lambda trial: trial.number))
    result = SweepResult(out=folder.path, problem=request.problem, trials=trials, stop_reason=stop_reason)
    folder.write_result(request, result)
    mirror.log_result(result)
    return result
