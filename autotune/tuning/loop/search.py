"""The search gives new recipes their first trial, as many at once as the runner can take."""

import math
from dataclasses import replace

from autotune.schema.errors import BadInput
from autotune.schema.lossy_choices import choice_label
from autotune.schema.result import StopReason
from autotune.schema.units import rounded
from autotune.search.candidates import Candidate
from autotune.tuning.loop.probe import probe_for, record_probe, submit_probe
from autotune.tuning.loop.record import record_trial
from autotune.tuning.loop.state import SweepState
from autotune.tuning.loop.trials import pass_quality_gate, submit_trial, wait_for_run
from autotune.tuning.runners.deadlines import deadline_s
from autotune.tuning.scheduler import NextTrial, next_trial
from autotune.tuning.spending import full_runs_s
from autotune.tuning.time_budget import Budget


def search(sweep: SweepState, running: dict[int, Candidate]) -> StopReason:
    """Run trials until there is a reason to stop and none is running, and return that reason.

    `running` holds the trials that have begun, by their numbers. It is left empty.
    """
    while True:
        choice = within_gpu_hours(sweep, choose_next(sweep), running)
        if isinstance(choice, NextTrial) and _can_begin(sweep, choice.candidate, running):
            if choice.probe:
                running[submit_probe(sweep, choice.candidate, choice.probe)] = choice.candidate
            elif pass_quality_gate(sweep, choice.candidate):
                running[_begin(sweep, choice)] = choice.candidate
        elif running:
            collect_one(sweep, running)
        else:
            assert not isinstance(choice, NextTrial), (
                "a runner with nothing to run has idle workers"
            )
            return choice


def collect_one(sweep: SweepState, running: dict[int, Candidate]) -> None:
    """Wait for the next trial or probe to end, record it and take it out of `running`."""
    runner = sweep.runners.search
    number, outcome = wait_for_run(sweep, runner)
    candidate = running.pop(number)
    if sweep.study.is_probing(number):
        record_probe(sweep, number, candidate, outcome)
    else:
        record_trial(sweep, runner, number, candidate, outcome)


def choose_next(sweep: SweepState) -> NextTrial | StopReason:
    """Return the scheduler's next trial if the sweep's limits allow it, or else why not."""
    settings = sweep.request.search
    if not sweep.study.trials_left:
        return "trials"
    if sweep.is_failing:
        return "failing"
    state = sweep.search_state()
    is_last = sweep.study.trials_left == 1
    choice = next_trial(sweep.candidates, sweep.sampler, state, settings, is_last=is_last)
    if not isinstance(choice, NextTrial):
        return choice
    candidate = choice.candidate
    probe = None if choice.is_baseline else probe_for(sweep, state, candidate)
    if probe and _has_time(sweep, sweep.budget, candidate, after_s=probe.expected_s):
        return replace(choice, probe=probe)
    if not settings.time_s:
        return choice

    model, recipe = candidate.problem.model, candidate.recipe
    if not _has_time(sweep, sweep.budget, candidate):
        return "time"
    if not sweep.gate.is_due(model, recipe):
        return choice
    if _has_time(sweep, sweep.budget, candidate, after_s=sweep.gate.expected_s(model, recipe)):
        return choice
    if choice.is_baseline:
        return "time"
    sweep.observer.note(
        f"Left out: {choice_label(recipe, candidate.problem)}, "
        "since search.time_s leaves no time for its quality gate."
    )
    sweep.rule_out(model, recipe)
    return choose_next(sweep)


def within_gpu_hours(
    sweep: SweepState, choice: NextTrial | StopReason, running: dict[int, Candidate]
) -> NextTrial | StopReason:
    """Return the choice if `search.gpu_hours` has room for it, beside the running trials.

    Raise BadInput if it has no room for the sweep's very first trial.
    """
    request, budget = sweep.request, sweep.gpu_budget
    if not isinstance(choice, NextTrial) or budget.left_s == math.inf:
        return choice
    candidate, trials = choice.candidate, sweep.study.trials
    if choice.is_baseline and request.setup and not trials:  # Its first run is over already.
        return choice
    runner, model, recipe = sweep.runners.search, candidate.problem.model, candidate.recipe
    is_full = runner is sweep.runners.full
    own_s = full_runs_s(request, [candidate], 1, trials) if is_full else 0
    if not (trials or running) and own_s >= budget.left_s:
        devices = request.problem.cluster.devices
        raise BadInput(
            f"search.gpu_hours={request.search.gpu_hours:g} leaves "
            f"{rounded(max(0, budget.device_s_left()) / 3600)} GPU-hours, and one trial is "
            f"predicted to take {rounded(devices * own_s / 3600)}. "
            "Raise it, or lower trainer.steps."
        )
    before_s = len(running) * own_s
    if sweep.gate.is_due(model, recipe):
        before_s += sweep.gate.expected_s(model, recipe)
    timeout_s = deadline_s(
        request.trainer, runner.startup, recipe, candidate.prediction.step_time_s
    )
    has_room = own_s < budget.left_s and budget.has_room_beside_the_running(timeout_s)
    return choice if has_room and _has_time(sweep, budget, candidate, before_s) else "gpu_hours"


def _has_time(sweep: SweepState, budget: Budget, candidate: Candidate, after_s: float = 0) -> bool:
    """Return whether the trial, begun `after_s` from now, leaves time for what must follow it."""
    runners, trials = sweep.runners, sweep.study.trials
    if runners.search is not runners.full:
        then_in_full = runners.full is not None
        return budget.has_time_for_proxy(trials, then_in_full=then_in_full, after_s=after_s)
    finalists = sweep.confirmation().finalists
    step_time_s = candidate.prediction.step_time_s
    return budget.has_time_for_trial(step_time_s, trials, finalists, after_s=after_s)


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
