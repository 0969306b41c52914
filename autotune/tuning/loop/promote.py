"""Promotion gives the best of the screened recipes a full trial, one at a time."""

from operator import methodcaller

from autotune.schema.trial import Trial
from autotune.tuning.loop.state import SweepState
from autotune.tuning.loop.trials import run_trial
from autotune.tuning.promotion import next_promotion


def promote_best(sweep: SweepState) -> bool:
    """Run the full trials that are due, and return whether any ran."""
    attempts_before = len(sweep.study.attempts)
    passed_over: list[Trial] = []
    while True:
        trials = [trial for trial in sweep.study.trials if trial not in passed_over]
        screened = next_promotion(sweep.request, trials)
        if screened is None:
            break
        candidate = sweep.candidate_of(screened)
        # A stored recipe may have become illegal, or may never have been judged by the gate.
        if candidate is None or sweep.gate.is_due(screened.model, screened.recipe):
            passed_over.append(screened)
            continue
        runner = sweep.runners.full
        if runner is None:
            break
        step_time_s = candidate.prediction.step_time_s
        has_time = methodcaller("has_time_for_promotion", step_time_s, sweep.study.trials)
        if short := sweep.budget_without(has_time):
            sweep.observer.note(
                f"{short.setting} leaves no time for the full trials that are due. "
                "Resume with more."
            )
            break
        sweep.observer.status(f"The recipe of trial {screened.number} gets a full trial.")
        run_trial(sweep, runner, candidate)
    return len(sweep.study.attempts) > attempts_before
