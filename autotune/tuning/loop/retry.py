"""A resumed sweep retries the stored trials whose failure may not be their recipe's fault."""

from autotune.schema.trial import Trial, current_trials
from autotune.tuning.loop.state import SweepState
from autotune.tuning.loop.trials import pass_quality_gate, run_trial


def retry_stored(sweep: SweepState, due: list[Trial]) -> bool:
    """Take trials off the list and run them again, and return whether any ran.

    Retries do not count against `search.trials`.
    """
    attempts_before = len(sweep.study.attempts)
    while due and not sweep.is_failing:
        trial = due.pop(0)
        candidate = sweep.candidate_of(trial)
        if candidate is None or trial not in current_trials(sweep.study.trials):
            continue
        runner = sweep.runners.full if trial.outcome.is_full else sweep.runners.search
        if runner is None:
            continue
        if sweep.is_out_of_time:
            break
        sweep.observer.status(f"The recipe of trial {trial.number} runs again.")
        if pass_quality_gate(sweep, candidate):
            run_trial(sweep, runner, candidate)
    return len(sweep.study.attempts) > attempts_before
