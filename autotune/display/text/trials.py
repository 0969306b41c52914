"""Fill in a sweep's table of trials, and write the footnotes under it."""

from collections.abc import Iterator

from autotune.display.text.evidence import evidence_lines
from autotune.display.text.lines import Line
from autotune.display.text.numerics import format_lines, set_apart_lines
from autotune.display.text.problem import describe_routing
from autotune.display.text.speeds import INTERVAL_HEADER, interval_cell
from autotune.schema.comparable import emulates_technique, is_emulated, needs_more_steps
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial
from autotune.schema.units import format_bytes, format_seconds

TRIAL_HEADERS = "tokens/s\n/device", INTERVAL_HEADER, "step", "spread", "MFU", "peak", "evidence"


def trial_cells(result: SweepResult, trial: Trial) -> list[str]:
    """Return a trial's figures in the order of TRIAL_HEADERS. If it failed, its status leads."""
    outcome, figures = trial.outcome, trial.outcome.figures
    if figures is None:
        needed = format_bytes(outcome.needed_bytes) if outcome.needed_bytes else ""
        return [outcome.status, "", "", "", "", needed, outcome.memory_evidence or ""]
    spread_s = figures.step_time_spread_s
    speed, mfu = f"{figures.tokens_per_s_per_device:,.0f}", f"{figures.mfu:.1%}"
    interval = interval_cell(result, trial)
    if claims_no_speed(result, trial):
        speed = interval = mfu = "-"
    return [
        speed,
        interval,
        format_seconds(figures.step_time_s),
        "-" if spread_s is None else f"{spread_s / figures.step_time_s:.1%}",
        mfu,
        format_bytes(figures.peak_bytes),
        figures.evidence,
    ]


def claims_no_speed(result: SweepResult, trial: Trial) -> bool:
    """Return whether the trial's technique is emulated, beside others that are ranked."""
    return emulates_technique(result.problem, trial.recipe.technique) and trial in result.set_apart


def remarks_on(result: SweepResult, trial: Trial) -> str:
    """Return the words that set a trial apart, such as "winner, baseline"."""
    is_yours = (trial.model, trial.recipe) == (result.problem.model, result.request.baseline)
    if not trial.outcome.figures:
        return "yours" if is_yours else ""
    remarks: list[str] = []
    if place := result.place_of(trial):
        remarks.append(place)
    is_baseline = result.baseline is not None and result.baseline.number == trial.number
    if is_baseline and not result.request.search.must_pass:
        remarks.append("yours" if result.request.baseline else "baseline")
    elif is_yours and trial in result.set_apart:
        remarks.append("yours")
    if is_emulated(result.problem, trial.recipe):
        remarks.append("emulated")
    if needs_more_steps(result.problem, trial.recipe.technique):
        remarks.append("needs more steps")
    if trial.gate and (trial.is_rejected or result.request.gate.train_rejected):
        remarks.append(f"gate {trial.gate.verdict}")
    if trial.outcome.status == "pruned":
        remarks.append("pruned")
    if not result.has_headroom(trial):
        remarks.append("tight")
    return ", ".join(remarks)


def footnote_lines(result: SweepResult) -> Iterator[Line]:
    """Yield what the trials' figures rest on and what they assume."""
    if result.request.trainer.capabilities.runs_own_command:
        # The user's script chooses which layers it quantises, and how it routes tokens.
        yield from evidence_lines(result)
        return
    yield from format_lines(result)
    yield from set_apart_lines((result.problem, trial.recipe) for trial in result.trials)
    yield from evidence_lines(result)
    for problem in result.request.problems:
        if routing := describe_routing(problem):
            yield "Routing", routing
            break
