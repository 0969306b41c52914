"""These are the steps of one memory probe: the choice of it, its submission and its record."""

from autotune.frameworks.vocabulary import trial_in_words
from autotune.schema.outcome import Outcome
from autotune.schema.units import format_bytes
from autotune.search.candidates import Candidate
from autotune.search.sampler import SearchState
from autotune.tuning.loop.record import cut_off_by
from autotune.tuning.loop.state import SweepState
from autotune.tuning.loop.trials import submit_run
from autotune.tuning.probing import MemoryProbe, memory_alone, worthwhile_probe
from autotune.tuning.runners.deadlines import deadline_s
from autotune.tuning.runners.protocol import Submission


def probe_for(sweep: SweepState, state: SearchState, candidate: Candidate) -> MemoryProbe | None:
    """Return the probe that should settle the candidate's memory before its trial, if any."""
    chances = state.forecast.chance_of_headroom(sweep.request.search.headroom)
    return worthwhile_probe(
        sweep.request,
        candidate,
        chance_of_headroom=float(chances[candidate.row]),
        cost=sweep.sampler.cost,
        fidelities=sweep.runners.search.probe_fidelities,
        earlier=sweep.study.probes,
    )


def submit_probe(sweep: SweepState, candidate: Candidate, probe: MemoryProbe) -> int:
    """Begin the probe, and return its number."""
    request, runner, prediction = sweep.request, sweep.runners.search, candidate.prediction
    sweep.started(runner)
    number = sweep.study.ask(candidate, is_probe=True)
    label = trial_in_words(request, candidate.problem.model, candidate.recipe)
    method = "a trace" if probe.fidelity == "trace" else f"{probe.run.steps} short steps"
    sweep.observer.status(
        f"probe {number}: {label} may be too large, at a predicted peak of "
        f"{format_bytes(prediction.peak_bytes)}, so {method} will check its memory first"
    )
    timeout_s = deadline_s(
        request.trainer, runner.startup, candidate.recipe, prediction.step_time_s
    )
    submission = Submission(
        number=number,
        run=probe.run,
        prediction=prediction,
        timeout_s=sweep.limit_timeout(timeout_s),
        probe=probe.fidelity,
    )
    submit_run(sweep, runner, submission)
    return number


def record_probe(sweep: SweepState, number: int, candidate: Candidate, outcome: Outcome) -> None:
    """Store and show what a probe found. One that a budget cut off is dropped."""
    outcome = sweep.runners.search.carry_over(outcome, candidate.problem.model, candidate.recipe)
    outcome = memory_alone(outcome, candidate)
    if setting := cut_off_by(sweep, outcome):
        sweep.study.drop(number)
        sweep.observer.status(f"probe {number}: stopped, since {setting} is over")
        return
    sweep.provenance.record(candidate.recipe, outcome)
    sweep.study.tell(number, outcome)
    sweep.observer.status(f"probe {number}: {_finding(sweep, outcome)}")


def _finding(sweep: SweepState, outcome: Outcome) -> str:
    """Return what the probe found, in words."""
    reason = outcome.message.strip().partition("\n")[0]
    if not outcome.settles_memory:
        return f"settled nothing, so a trial will have to. {reason}"
    if outcome.figures is None:
        return f"does not fit. {reason}"
    peak = f"a {outcome.memory_evidence} peak of {format_bytes(outcome.figures.peak_bytes)}"
    if sweep.request.leaves_headroom(outcome):
        return f"fits, with {peak}"
    return f"fits, but {peak} leaves less than search.headroom free"
