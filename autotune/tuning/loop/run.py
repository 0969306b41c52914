"""This module runs the phases of a sweep in their order."""

from autotune.schema.result import StopReason
from autotune.tuning.loop.confirm import confirm_finalists
from autotune.tuning.loop.left_behind import take_over_trials
from autotune.tuning.loop.promote import promote_best
from autotune.tuning.loop.retry import retry_stored
from autotune.tuning.loop.search import collect_one, search
from autotune.tuning.loop.state import SweepState
from autotune.tuning.resume import retries_on_resume, trials_with_a_hidden_nan


def run_loop(sweep: SweepState) -> StopReason:
    """Run every trial and confirmation run that is due, and return why the search stopped."""
    try:
        return _run_phases(sweep)
    finally:
        sweep.end_runs()


def _run_phases(sweep: SweepState) -> StopReason:
    study = sweep.study
    for trial in study.trials:
        if trial.is_rejected:
            sweep.rule_out(trial.model, trial.recipe)

    retries = retries_on_resume(study.trials, study.repeats, sweep.request.trainer.timeout_s)
    running = take_over_trials(sweep)
    while running and retries.first:  # Retries run while no other trial does.
        collect_one(sweep, running)
    retry_stored(sweep, retries.first)
    sweep.forget_failures()  # retries that fail again must not keep new recipes from running

    # What a full trial or a retry shows may make another recipe worth trying.
    while True:
        stop_reason = search(sweep, running)
        if promote_best(sweep):
            continue
        if stop_reason == "failing":
            break
        if not retry_stored(sweep, retries.last or trials_with_a_hidden_nan(study.trials)):
            break

    confirm_finalists(sweep)
    return stop_reason
