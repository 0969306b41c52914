"""A sweep's table of trials, and the small print under it."""

from collections.abc import Iterator

from autotune.display.text.evidence import evidence_lines
from autotune.display.text.numerics import format_lines
from autotune.display.text.problem import routing_of
from autotune.schema.result import SweepResult
from autotune.schema.trial import Trial
from autotune.schema.units import format_bytes, format_seconds

TRIAL_HEADERS = "tokens/s\n/device", "step", "spread", "MFU", "peak", "evidence"


def trial_cells(trial: Trial) -> list[str]:
    outcome = trial.outcome
    if (figures := outcome.figures) is None:
        needed = format_bytes(outcome.needed_bytes) if outcome.needed_bytes else ""
        return [outcome.status, "", "", "", needed, outcome.memory_evidence or ""]
    spread_s = figures.step_time_spread_s
    return [
        f"{figures.tokens_per_s_per_device:,.0f}",
        format_seconds(figures.step_time_s),
        "-" if spread_s is None else f"{spread_s / figures.step_time_s:.1%}",
        f"{figures.mfu:.1%}",
        format_bytes(figures.peak_bytes),
        figures.evidence,
    ]


def remarks_on(result: SweepResult, trial: Trial) -> str:
    if not trial.outcome.figures:
        return ""
    is_baseline = (
        result.baseline
        and result.baseline.number == trial.number
        and not result.request.search.must_pass
    )
    remarks = {
        "yours" if result.request.baseline else "baseline": is_baseline,
        "emulated": result.problem.emulates(trial.recipe),
        "pruned": trial.outcome.status == "pruned",
        "tight": not result.has_headroom(trial),
    }
    return ", ".join(word for word, holds in remarks.items() if holds)


def closing_lines(result: SweepResult) -> Iterator[tuple[str, str]]:
    if (
        not result.request.trainer.is_command
    ):  # the user's script chooses its own layers, and its own routing
        yield from format_lines(result)
    yield from evidence_lines(result)
    if not result.request.trainer.is_command and (
        routing := next(filter(None, map(routing_of, result.request.problems)), None)
    ):
        yield "Routing", routing
