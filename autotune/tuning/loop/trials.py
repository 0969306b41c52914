"""These are the steps of one trial: the quality gate, its submission and its wait."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from autotune.frameworks.vocabulary import trial_in_words
from autotune.schema.outcome import Outcome
from autotune.schema.run import PruningPoint, Run, Step
from autotune.search.candidates import Candidate
from autotune.search.pruner import STEPS_TO_JUDGE
from autotune.tuning.loop.record import record_trial
from autotune.tuning.loop.state import SweepState
from autotune.tuning.runners.deadlines import deadline_s
from autotune.tuning.runners.protocol import Runner, Submission, wait_for_outcome


def run_trial(sweep: SweepState, runner: Runner, candidate: Candidate) -> None:
    """Run one trial to its end while no other is running, and record it."""
    number = submit_trial(sweep, runner, candidate, may_prune=False)
    _, outcome = wait_for_run(sweep, runner)
    record_trial(sweep, runner, number, candidate, outcome)


def submit_trial(
    sweep: SweepState, runner: Runner, candidate: Candidate, *, may_prune: bool
) -> int:
    """Begin a new trial of the candidate, and return its number."""
    sweep.started(runner)  # the workers start before the trial's clock does
    number, run = _open_trial(sweep, candidate)
    step_time_s = candidate.prediction.step_time_s
    timeout_s = deadline_s(sweep.request.trainer, runner.startup, run.recipe, step_time_s)
    submission = Submission(
        number=number,
        run=run,
        prediction=candidate.prediction,
        timeout_s=sweep.limit_timeout(timeout_s),
        pruning_point=_pruning_point(sweep, number, run) if may_prune else None,
    )
    submit_run(sweep, runner, submission)
    return number


def submit_run(sweep: SweepState, runner: Runner, submission: Submission) -> None:
    """Begin any run, and keep room for it in the GPU budget."""
    sweep.started(runner).submit(submission)
    sweep.gpu_budget.begin(submission.number, submission.timeout_s)


def wait_for_run(sweep: SweepState, runner: Runner) -> tuple[int, Outcome]:
    """Return the number and the outcome of the next of the runner's runs to end.

    A probe's steps are not shown, since their times are not the job's.
    """
    updates = (
        (number, update)
        for number, update in sweep.started(runner).updates()
        if isinstance(update, Outcome) or not sweep.study.is_probing(number)
    )
    number, outcome = wait_for_outcome(updates, sweep.observer)
    sweep.gpu_budget.end(number)
    return number, outcome


def pass_quality_gate(sweep: SweepState, candidate: Candidate) -> bool:
    """Run the quality gate if it is due, and return whether the candidate may have its trial.

    If it may not, one trial in the record stands for every recipe with the same lossy choices.
    """
    refusal = _refusal(sweep, candidate)
    if refusal is None:
        return True
    runner = sweep.runners.search
    number, _ = _open_trial(sweep, candidate)
    record_trial(sweep, runner, number, candidate, replace(refusal, trainer=runner.fidelity))
    sweep.rule_out(candidate.problem.model, candidate.recipe)
    return False


def _refusal(sweep: SweepState, candidate: Candidate) -> Outcome | None:
    """Return the outcome to record if the gate rejects the candidate, or cannot judge it."""
    model, recipe = candidate.problem.model, candidate.recipe
    if sweep.gate.is_due(model, recipe):
        runner = sweep.runners.search
        sweep.started(runner)
        failure = sweep.gate.run(model, recipe, runner, sweep.limit_timeout(math.inf))
        if failure:
            return failure
    result = sweep.gate.result_for(model, recipe)
    if result is None or not result.faults:
        return None
    if sweep.request.gate.train_rejected:
        sweep.rule_out(model, recipe)  # It cannot win, so this one trial is enough.
        return None
    message = result.reason
    if recipe.technique:
        message += " gate.train_rejected=true trains it all the same."
    return Outcome(status="rejected", message=message)


def _open_trial(sweep: SweepState, candidate: Candidate) -> tuple[int, Run]:
    """Add a trial to the study and announce it. Return its number, and what it is to run."""
    model = candidate.problem.model
    number = sweep.study.ask(candidate)
    run = sweep.request.run(candidate.recipe, model)
    label = trial_in_words(sweep.request, model, run.recipe)
    sweep.observer.trial_started(number, label, run, candidate.prediction)
    return number, run


def _pruning_point(sweep: SweepState, number: int, run: Run) -> PruningPoint | None:
    """Return where to judge the run, or None if it would be over by then."""
    step = run.warmup_steps + STEPS_TO_JUDGE
    if step >= run.steps:
        return None
    return PruningPoint(step, partial(_cannot_win, sweep, number))


def _cannot_win(sweep: SweepState, number: int, steps: Sequence[Step]) -> bool:
    """Return whether a trial is clearly slow, or lacks the headroom that another one has left."""
    is_slow = sweep.study.should_prune(number, steps)
    lacks_headroom = max(step.peak_bytes for step in steps) > sweep.request.most_peak_bytes
    return is_slow or (lacks_headroom and sweep.study.has_answer)
