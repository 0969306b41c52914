"""Recording stores each outcome as soon as it is known, so that no finished run is lost."""

from dataclasses import replace

from autotune.schema.model import Model
from autotune.schema.outcome import Outcome
from autotune.schema.recipe import Recipe
from autotune.schema.result import Repeat
from autotune.schema.trial import Trial, with_the_same_peak_flops
from autotune.search.candidates import Candidate
from autotune.tuning.loop.state import SweepState
from autotune.tuning.runners.protocol import Runner


def record_trial(
    sweep: SweepState, runner: Runner, number: int, candidate: Candidate, outcome: Outcome
) -> None:
    """Store, show and mirror a trial's outcome. One that a budget cut off is dropped."""
    model, recipe = candidate.problem.model, candidate.recipe
    outcome = sweep.gate.add_device_time(outcome)
    outcome = _comparable(sweep, runner, outcome, model, recipe)
    if outcome.status == "pruned" and not sweep.request.leaves_headroom(outcome):
        steps = f"{outcome.steps[-1].number} of {sweep.request.trainer.steps} steps"
        message = f"It leaves less than search.headroom free, so cut short after {steps}."
        outcome = replace(outcome, message=message)
    if setting := cut_off_by(sweep, outcome):
        sweep.study.drop(number)
        outcome = replace(outcome, message=f"{setting} is over, so this trial does not count.")
    else:
        sweep.provenance.record(recipe, outcome)
        sweep.study.tell(number, outcome, sweep.gate.result_for(model, recipe))
    sweep.observer.trial_finished(number, outcome)
    sweep.mirror.log_trials(sweep.study.trials)


def record_repeat(sweep: SweepState, runner: Runner, trial: Trial, repeat: Repeat) -> bool:
    """Show and store a confirmation run's outcome. Return False if a budget cut it off."""
    outcome = _comparable(sweep, runner, repeat.outcome, trial.model, trial.recipe)
    sweep.observer.trial_finished(trial.number, outcome)
    if cut_off_by(sweep, outcome):
        return False
    sweep.provenance.record(trial.recipe, outcome)
    sweep.study.add_repeat(replace(repeat, outcome=outcome))
    return True


def _comparable(
    sweep: SweepState, runner: Runner, outcome: Outcome, model: Model, recipe: Recipe
) -> Outcome:
    """Return the outcome in the tuned framework's terms, and with an MFU on the sweep's scale."""
    problem_of = sweep.request.problem_of
    outcome = runner.carry_over(outcome, model, recipe)
    return with_the_same_peak_flops(
        outcome, problem_of(model), recipe, sweep.study.trials, problem_of
    )


def cut_off_by(sweep: SweepState, outcome: Outcome) -> str | None:
    """Return the setting of the budget that ended the run, if one did.

    Such a run is not stored, so its device time is counted here.
    """
    if outcome.status != "timeout":
        return None
    if sweep.gpu_budget.is_used_up_by(outcome):
        setting = sweep.gpu_budget.setting
    elif sweep.is_out_of_time:
        setting = sweep.budget.setting
    else:
        return None
    if outcome.trainer != "trace":
        sweep.gpu_budget.count_dropped(outcome.device_s or 0)
    return setting
