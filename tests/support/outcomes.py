"""Outcomes with chosen figures, for the parts that only keep and order them."""

from dataclasses import replace

from autotune.schema.outcome import Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.recipe import Recipe
from autotune.schema.result import SweepResult
from autotune.schema.run import Started, Step
from autotune.schema.trial import Trial
from autotune.tuning.confirmation.finalists import Confirmation
from support.problems import LLAMA, make_run

PREDICTION = Prediction(
    step_time_s=0.5, tokens_per_s_per_device=128.0, peak_bytes=2**29, fit_probability=0.9
)


def measured(*times_s, peak_bytes=2**28):
    """Return the outcome of two slow warm-up steps, and then steps of these times."""
    steps = [
        Step(
            number=number,
            loss=9.0 - number,
            grad_norm=1.0,
            time_s=time_s,
            warmup=number <= 2,
            peak_bytes=peak_bytes,
        )
        for number, time_s in enumerate([60.0, 50.0, *times_s], start=1)
    ]
    return Outcome.from_events(
        make_run(steps=len(steps)), [Started(device_name="CPU", peak_flops_per_s=1e9), *steps]
    )


def make_trial(number, outcome, model=LLAMA, **recipe):
    return Trial(
        number=number,
        model=model,
        recipe=Recipe(**recipe),
        prediction=PREDICTION,
        outcome=outcome,
        started_at_s=1.7e9,
        finished_at_s=1.7e9 + 5,
    )


def make_result(request, out, trials, repeats=()):
    trials = tuple(replace(trial, model=request.problem.model) for trial in trials)
    verdict = Confirmation(request, trials, repeats).verdict()
    return SweepResult(
        out=out, request=request, trials=trials, stop_reason="trials", verdict=verdict
    )
