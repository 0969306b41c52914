"""Confirmation runs measure the finalists again, in interleaved rounds."""

from collections.abc import Iterator
from operator import methodcaller

from autotune.frameworks.vocabulary import trial_in_words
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
    A queue gives each job other nodes anyway, so there the runs of a round wait side by side.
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
        together = due if sweep.request.launcher.is_queued else [trial]
        for finalist, outcome in _run_again(sweep, runner, together):
            repeat = confirmation.repeat_of(finalist, outcome)
            if not record_repeat(sweep, runner, finalist, repeat):
                return


def _run_again(
    sweep: SweepState, runner: Runner, finalists: list[Trial]
) -> Iterator[tuple[Trial, Outcome]]:
    """Run the first finalist, and as many more as there is room for. Yield them in their order."""
    begun: list[Trial] = []
    for trial in finalists:
        submission = _submission(sweep, runner, trial)
        has_room = sweep.gpu_budget.has_room_beside_the_running(submission.timeout_s)
        if begun and not (has_room and runner.has_idle_workers):
            break
        label = trial_in_words(sweep.request, trial.model, trial.recipe)
        sweep.observer.trial_started(trial.number, label, submission.run, None)
        submit_run(sweep, runner, submission)
        begun.append(trial)
    outcomes: dict[int, Outcome] = {}
    for trial in begun:
        while trial.number not in outcomes:
            number, outcome = wait_for_run(sweep, runner)
            outcomes[number] = outcome
        yield trial, outcomes[trial.number]


def _submission(sweep: SweepState, runner: Runner, trial: Trial) -> Submission:
    request = sweep.request
    run = request.run(trial.recipe, trial.model)
    step_time_s = max(figures_of(trial).step_time_s, trial.prediction.step_time_s)
    timeout_s = deadline_s(request.trainer, runner.startup, trial.recipe, step_time_s)
    return Submission(
        number=trial.number,
        run=run,
        prediction=trial.prediction,
        timeout_s=sweep.limit_timeout(timeout_s),
        first_outcome=trial.outcome,
    )
