"""What stands behind a sweep's figures: the winner's trace, its projection, and the device-seconds."""

from collections import Counter
from collections.abc import Iterator

from autotune.schema.readings import StageTrace
from autotune.schema.request import Request
from autotune.schema.result import SweepResult, figures_of
from autotune.schema.trial import Trial
from autotune.schema.units import format_bytes, rounded

WORTH_NAMING = 0.001  # of the total
SPENT_ON = {"trace": "traces", "slice": "traces and slices", "full": "full trials"}


def evidence_of(request: Request, trial: Trial) -> str:
    figures, outcome = figures_of(trial), trial.outcome
    time: str = figures.time_evidence
    if time == "projected":
        source = "a slice of the built-in trainer" if request.stand_in else "a slice"
        time += f" from {'the built-in trainer' if outcome.trainer == 'full' else source}"
    time += f" on {outcome.device_name}" * (figures.time_evidence != "predicted")
    alike = outcome.trainer == "full" and figures.time_evidence == figures.memory_evidence
    return time if alike else f"time {time}, memory {figures.memory_evidence}"


def evidence_lines(result: SweepResult) -> Iterator[tuple[str, str]]:
    best = result.best
    if best and (proxy := result.proxy_of(best)) and not result.request.search.must_pass:
        if proxy.outcome.trace:
            yield from _of_trace(proxy, proxy.outcome.trace.fullest)
        if proxy.outcome.message:
            yield "Caution", proxy.outcome.message
        if proxy.number != best.number and (screened := proxy.outcome.figures):
            figures = figures_of(best)
            yield (
                "Screened",
                f"in trial {proxy.number} its {screened.time_evidence} step was "
                f"{screened.step_time_s / figures.step_time_s - 1:+.1%} off, and its {screened.memory_evidence} peak "
                f"{screened.peak_bytes / figures.peak_bytes - 1:+.1%}",
            )
    spent = {rung: device_s for rung, device_s in result.device_s.items() if device_s}
    if spent:
        parts = ", ".join(
            f"{rounded(device_s)} in {SPENT_ON[rung]}" for rung, device_s in spent.items()
        )
        yield (
            "Spent",
            f"{rounded(sum(spent.values()))} device-seconds" + f": {parts}" * (len(spent) > 1),
        )
    elif result.request.trainer.kind == "trace":
        yield "Spent", "no device-seconds"


def _largest(sizes: Counter[str]) -> list[tuple[str, int]]:
    return [
        (name, size) for name, size in sizes.most_common() if size >= WORTH_NAMING * sizes.total()
    ]


def _of_trace(trial: Trial, stage: StageTrace) -> Iterator[tuple[str, str]]:
    sizes, figures = Counter(stage.memory_bytes), trial.outcome.figures
    if figures and figures.peak_bytes > stage.peak_bytes:
        sizes["the allocator's reserve (predicted)"] = figures.peak_bytes - stage.peak_bytes
    where = f"on stage {stage.stage}, " * (trial.recipe.pp > 1)
    yield (
        "Traced",
        where + ", ".join(f"{name} {format_bytes(size)}" for name, size in _largest(sizes)),
    )
    calls, sent = Counter[str](), Counter[str]()
    for each in stage.collectives:
        calls[f"{each.purpose} {each.kind}"] += round(each.calls)
        sent[f"{each.purpose} {each.kind}"] += round(each.calls * each.size_bytes)
    if calls:
        listed = ", ".join(
            f"{calls[name]:,} {name} of {format_bytes(size)} in all"
            for name, size in _largest(sent)
        )
        yield "", f"each step, {listed}"
