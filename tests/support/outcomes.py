"""Outcomes with chosen figures, for the parts that only keep and order them."""

from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path

from autotune.schema.outcome import Outcome
from autotune.schema.prediction import Prediction
from autotune.schema.recipe import Recipe
from autotune.schema.result import SweepResult
from autotune.schema.run import Started, Step
from autotune.schema.trial import Trial
from autotune.schema.units import MIB
from autotune.tuning.confirmation.finalists import Confirmation
from support.problems import LLAMA, make_run
from support.requests import request_of

SWEEP = (
    "model=tiny cluster=h100 cluster.devices=2 job.global_batch=16 cluster.memory=100MiB "
    "recipe.precision=fp32"
)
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
        out=out,
        request=request,
        trials=trials,
        stop_reason="trials",
        verdict=verdict,
        repeats=tuple(repeats),
    )


def run(step_s, peak_mib=50):
    """Return the outcome of a run with this step time, or with this status if it is a string."""
    if isinstance(step_s, str):
        return Outcome(status=step_s)
    return measured(step_s, step_s, peak_bytes=peak_mib * MIB)


def judge(runs, words="", peaks_mib=None):
    """Return the sweep's result, and the micro-batches in the order that they ran again.

    `runs` has the step times of each micro-batch's runs. The last one holds for all later runs.
    """
    request = request_of(f"{SWEEP} {words}")
    peaks_mib = peaks_mib or {}
    left = {size: chain(times_s, repeat(times_s[-1])) for size, times_s in runs.items()}

    def next_run(size):
        return run(next(left[size]), peaks_mib.get(size, 50))

    trials = [
        make_trial(number, next_run(size), request.problem.model, micro_batch=size)
        for number, size in enumerate(runs)
    ]
    repeats = []
    order = []
    while True:
        confirmation = Confirmation(request, trials, repeats)
        due = confirmation.rest_of_round()
        if not due:
            return make_result(request, Path("out"), trials, repeats), order
        size = due[0].recipe.micro_batch
        order.append(size)
        repeats.append(confirmation.repeat_of(due[0], next_run(size)))


def repeated_result(runs, words=""):
    """Return the result of `judge` alone."""
    return judge(runs, words)[0]
