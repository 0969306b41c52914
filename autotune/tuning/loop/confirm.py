"""Confirmation runs measure the finalists again, in interleaved rounds."""

from operator import methodcaller

from autotune.schema.outcome import Outcome
from autotune.schema.result import figures_of
from autotune.schema.trial import Trial
from autotune.schema.units import counted
from autotune.tuning.loop.record import record_repeat
from autotune.tuning.loop.state import SweepState
from autotune.tuning.loop.trials import submit_run, wait_for_run
from autotune.tuning.runners.deadlines import deadline_s
from autotune.tuning.runners.protocol import Runner, Submission


def confirm_finalists(sweep: SweepState) -> None:
    """Run the confirmation runs that are due, for as long as the budgets allow.

    They run one at a time and on one worker group, so that all finalists meet the same conditions.
    """
    announced: tuple[int, ...] = ()
    while True:
        confirmation = sweep.confirmation()
        due = confirmation.rest_of_round()
        if not due:
            return
        has_time = methodcaller("has_time_for_round", due, sweep.study.trials)
        if short := sweep.budget_without(has_time):
            sweep.observer.note(
                f"{short.setting} leaves no time for the rest of the confirmation runs. "
                "Resume with more to run them."
            )
            return
        trial = due[0]
        runner = sweep.runners.full or sweep.runners.search
        if runner.fidelity != trial.outcome.trainer:  # its first run was on other devices
            return
        sweep.started(runner)
        if confirmation.numbers != announced:
            announced = confirmation.numbers
            sweep.observer.status(f"Measuring {counted(len(announced), 'finalist')} again.")
        outcome = _run_again(sweep, runner, trial)
        if not record_repeat(sweep, runner, trial, confirmation.repeat_of(trial, outcome)):
            return


def _run_again(sweep: SweepState, runner: Runner, trial: Trial) -> Outcome:
    request = sweep.request
    run = request.run(trial.recipe, trial.model)
    step_time_s = max(figures_of(trial).step_time_s, trial.prediction.step_time_s)
    timeout_s = deadline_s(request.trainer, runner.startup, trial.recipe, step_time_s)
    submission = Submission(
        number=trial.number,
        run=run,
        prediction=trial.prediction,
        timeout_s=sweep.limit_timeout(timeout_s),
        first_outcome=trial.outcome,
    )
    sweep.observer.trial_started(trial.number, request.label(trial.model, trial.recipe), run, None)
    submit_run(sweep, runner, submission)
    _, outcome = wait_for_run(sweep, runner)
    return outcome
