"""Choose the trial to hand out next, as the sweep's own search would."""

from dataclasses import replace

from autotune.frameworks.vocabulary import choice_in_words
from autotune.schema.errors import BadInput
from autotune.schema.result import StopReason
from autotune.schema.trial import current_trials
from autotune.search.candidates import Candidate
from autotune.tuning.handout.recording import candidate_as_asked, trials_out
from autotune.tuning.handout.runs import Elsewhere
from autotune.tuning.loop.search import choose_next, within_gpu_hours
from autotune.tuning.loop.state import SweepState
from autotune.tuning.runners.selection import Runners
from autotune.tuning.scheduler import NextTrial, fail_alike


def choose(sweep: SweepState) -> Candidate | StopReason:
    """Return the candidate to hand out, or why there is none. The trials that are out count."""
    study, request = sweep.study, sweep.request
    runner = Elsewhere(request)
    sweep.runners = Runners(search=runner, full=runner)
    running = {}
    for number in trials_out(sweep):
        asked = study.handed_out[number]
        running[number] = candidate_as_asked(sweep, asked)
        study.reopen(number, running[number], asked.started_at_s)
    for trial in study.trials:
        if trial.is_rejected:
            sweep.rule_out(trial.model, trial.recipe)

    if not request.search.must_pass and fail_alike(study.attempts, since=0):
        return "failing"
    if retry := _retry_due(sweep):
        choice = within_gpu_hours(sweep, NextTrial(retry), running)
        return choice.candidate if isinstance(choice, NextTrial) else choice
    # That budget is for one command, and no trial runs within this one.
    sweep.request = replace(request, search=replace(request.search, time_s=None))
    try:
        return _without_the_gate(sweep, running)
    finally:
        sweep.request = request


def _retry_due(sweep: SweepState) -> Candidate | None:
    """Return a recipe whose only run met an infrastructure failure, which a sweep would repeat."""
    study = sweep.study
    subjects = [trial.subject for trial in (*study.attempts, *study.handed_out.values())]
    for trial in current_trials(study.trials):
        is_due = trial.outcome.of_machine and subjects.count(trial.subject) == 1
        if is_due and (candidate := sweep.candidate_of(trial)):
            return candidate
    return None


def _without_the_gate(sweep: SweepState, running: dict[int, Candidate]) -> Candidate | StopReason:
    """Return the search's choice, passing over the recipes that the quality gate has to judge."""
    left_out = []
    while True:
        choice = within_gpu_hours(sweep, choose_next(sweep), running)
        if not isinstance(choice, NextTrial):
            break
        model, recipe = choice.candidate.problem.model, choice.candidate.recipe
        if not sweep.gate.is_due(model, recipe):
            break
        left_out.append(choice_in_words(sweep.request.problem, recipe))
        if recipe == sweep.request.baseline:
            raise BadInput(_needs_the_gate(left_out))
        sweep.rule_out(model, recipe)

    if isinstance(choice, NextTrial) or sweep.study.trials or sweep.study.handed_out:
        if left_out:
            sweep.observer.note(f"Left out: {_needs_the_gate(left_out)}")
    elif left_out:
        raise BadInput(_needs_the_gate(left_out))
    return choice.candidate if isinstance(choice, NextTrial) else choice


def _needs_the_gate(labels: list[str]) -> str:
    return (
        f"{', '.join(labels)} must first pass the quality gate, which only `autotune sweep` runs. "
        "To do without the gate, add gate.steps=0."
    )
