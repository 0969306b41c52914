"""Train one recipe for as many steps as asked."""

from autotune.api.observer import Observer
from autotune.api.preflight import deadline_s, gang_limit, price_space
from autotune.schema.outcome import Outcome, Prediction
from autotune.schema.request import Request
from autotune.schema.run import Run
from autotune.workers.start import warm_pool


def choose_run(request: Request, observer: Observer | None = None) -> tuple[Run, Prediction]:
    """The recipe to train. A field that the request leaves open takes its plainest value that should fit."""
    predictions = price_space(request, observer or Observer())
    likely = max(0.5, request.search.min_fit_probability)
    recipe = min(
        predictions, key=lambda each: (predictions[each].fit_probability < likely, request.problem.intricacy(each))
    )
    return request.run(recipe), predictions[recipe]


def train(request: Request, observer: Observer | None = None) -> tuple[Run, Outcome]:
    observer = observer or Observer()
    run, prediction = choose_run(request, observer)
    gangs = min(1, gang_limit(request))
    observer.status("Starting the workers.")
    with warm_pool(request, gangs) as pool:
        observer.trial_started(0, run, prediction)
        pool.submit(0, run, deadline_s(request, prediction))
        for number, update in pool.updates():
            if isinstance(update, Outcome):
                observer.trial_finished(number, update)
                return run, update
            observer.step_finished(number, update)
    raise AssertionError("a trial's updates end with its outcome")
