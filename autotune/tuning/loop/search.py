"""The search gives new recipes their first trial, as many at once as the runner can take."""

from autotune.schema.lossy_choices import choice_label
from autotune.schema.result import StopReason
from autotune.search.candidates import Candidate
from autotune.tuning.loop.record import record_trial
from autotune.tuning.loop.state import SweepState
from autotune.tuning.loop.trials import pass_quality_gate, submit_trial, wait_for_run
from autotune.tuning.scheduler import NextTrial, next_trial


def search(sweep: SweepState) -> StopReason:
    """Run trials until there is a reason to stop and none is running, and return that reason."""
    running: dict[int, Candidate] = {}
    while True:
        choice = _choose(sweep)
        if isinstance(choice, NextTrial) and _can_begin(sweep, choice.candidate, running):
            if pass_quality_gate(sweep, choice.candidate):
                running[_begin(sweep, choice)] = choice.candidate
        elif running:
            runner = sweep.runners.search
            number, outcome = wait_for_run(sweep, runner)
            record_trial(sweep, runner, number, running.pop(number), outcome)
        else:
            assert not isinstance(choice, NextTrial), (
                "a runner with nothing to run has idle workers"
            )
            return choice


def _choose(sweep: SweepState) -> NextTrial | StopReason:
    """Return the scheduler's next trial if the sweep's limits allow it, or else why not."""
    settings = sweep.request.search
    if not sweep.study.trials_left:
        return "trials"
    if sweep.is_failing:
        return "failing"
    choice = next_trial(sweep.candidates, sweep.sampler, sweep.study.search_state(), settings)
    if not isinstance(choice, NextTrial) or not settings.time_s:
        return choice

    candidate = choice.candidate
    model, recipe = candidate.problem.model, candidate.recipe
    if not _has_time(sweep, candidate):
        return "time"
    if not sweep.gate.is_due(model, recipe):
        return choice
    if _has_time(sweep, candidate, after_s=sweep.gate.expected_s(model, recipe)):
        return choice
    if choice.is_baseline:
        return "time"
    sweep.observer.note(
        f"Left out: {choice_label(recipe)}, "
        "since search.time_s leaves no time for its quality gate."
    )
    sweep.rule_out(model, recipe)
    return _choose(sweep)


def _has_time(sweep: SweepState, candidate: Candidate, after_s: float = 0) -> bool:
    """Return whether the trial, begun `after_s` from now, leaves time for what must follow it."""
    runners, trials = sweep.runners, sweep.study.trials
    if runners.search is not runners.full:
        then_in_full = runners.full is not None
        return sweep.budget.has_time_for_proxy(trials, then_in_full=then_in_full, after_s=after_s)
    finalists = sweep.confirmation().finalists
    step_time_s = candidate.prediction.step_time_s
    return sweep.budget.has_time_for_trial(step_time_s, trials, finalists, after_s=after_s)


def _can_begin(sweep: SweepState, candidate: Candidate, running: dict[int, Candidate]) -> bool:
    if not sweep.started(sweep.runners.search).has_idle_workers:
        return False
    # The gate keeps the driver busy, so it waits for the running trials, which need the driver.
    return not (running and sweep.gate.is_due(candidate.problem.model, candidate.recipe))


def _begin(sweep: SweepState, choice: NextTrial) -> int:
    """Submit the chosen trial, and return its number."""
    runner = sweep.runners.search
    needs_all_steps = choice.is_baseline or choice.is_emulated
    may_prune = sweep.request.search.prunes and runner.can_prune and not needs_all_steps
    return submit_trial(sweep, runner, choice.candidate, may_prune=may_prune)
