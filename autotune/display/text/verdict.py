"""A sweep's verdict: why it stopped, the winner, and what to change."""

from collections.abc import Iterator, Sequence

from autotune.display.text.evidence import evidence_of
from autotune.schema.recipe import as_typed
from autotune.schema.result import CONFIDENCE, Finalist, SweepResult, Verdict, figures_of
from autotune.schema.trial import Trial, current_trials
from autotune.schema.units import counted, format_bytes, format_share

INTERVAL = f"{CONFIDENCE:.0%} interval"
MOST_UNMEASURED = 3  # that get a line each
STOP_REASONS = {
    "trials": "search.trials is reached",
    "time": "search.time_s leaves no time for another",
    "converged": "nothing untried is likely to gain more than {tolerance}",
    "exhausted": "it has tried every recipe that is likely to fit",
    "failing": "trial after trial fails with the same error",
    "interrupted": "interrupted",
    "error": "an error",
}


def stop_line(result: SweepResult) -> str:
    reason = STOP_REASONS[result.stop_reason].format(
        tolerance=format_share(result.request.search.tolerance)
    )
    if result.stop_reason == "exhausted" and any(
        trial.gate and trial.gate.faults for trial in result.trials
    ):
        reason += " and to pass the quality gate"
    return f"Stopped after {counted(len(current_trials(result.trials)), 'trial')}: {reason}."


def winner_of(result: SweepResult, verdict: Verdict) -> str:
    best = verdict.best.trial
    return f"{'keep yours, ' * verdict.keep_yours}{result.label(best)} (trial {best.number})"


def interval_of(finalist: Finalist) -> str:
    return "-".join(f"{speed:,.0f}" for speed in finalist.interval or ())


def verdict_lines(result: SweepResult, verdict: Verdict) -> Iterator[tuple[str, str]]:
    request, best, cluster = result.request, verdict.best.trial, result.problem.cluster
    figures = figures_of(best)
    runs = f" ({interval_of(verdict.best) or 'one run'})" * (figures.time_evidence != "predicted")
    yield (
        "",
        f"{figures.tokens_per_s_per_device:,.0f} tokens/s/device{runs}, "
        f"peak {format_bytes(figures.peak_bytes)} of {format_bytes(cluster.memory_bytes)}, "
        + evidence_of(request, best),
    )
    if cost := cluster.cost_per_billion_tokens(figures.tokens_per_s_per_device):
        yield (
            "Cost",
            f"{cost:,.2f} for a billion tokens, at {cluster.price_per_device_hour:g} a device-hour",
        )
    if verdict.tied:
        why = (
            "yours needs no change"
            if verdict.keep_yours
            else "the winner is the lowest-memory finalist among them"
        )
        tied = (
            figures_of(each.trial)
            for each in verdict.finalists
            if each.trial.number in verdict.tied
        )
        if not verdict.keep_yours and any(each.peak_bytes < figures.peak_bytes for each in tied):
            why += " that is as fast as the baseline"
        yield "Tie", f"with {_trials(verdict.tied)}, within the noise; {why}"
    yield from _against_the_baseline(result, verdict)
    if result.changes:
        yield (
            "Change",
            ", ".join(
                f"{key} {as_typed(old)} -> {as_typed(new)}"
                for key, (old, new) in result.changes.items()
            ),
        )
    if lossy := [
        *best.recipe.lossy_choices,
        *(key for key in result.changes if key.startswith("model.")),
    ]:
        resized = f"; it has {best.model.parameters:,} parameters" * (
            best.model != result.problem.model
        )
        unchecked = "; the quality gate did not check it" * bool(
            best.recipe.lossy_choices and not best.gate
        )
        yield "Caution", f"{', '.join(lossy)} changes what is learned{resized}{unchecked}"
    if best.outcome.launched and cluster.platform != "cpu" and figures.mfu > 1:
        yield (
            "Caution",
            f"an MFU of {figures.mfu:.0%} cannot be: a step of the script is less than the job describes",
        )
    if best.model.approximate:
        yield "Caution", f"the model is approximate: {best.model.approximate}"
    headroom = f"search.headroom={format_share(request.search.headroom)}"
    tight = [trial for trial in result.ranked if not result.has_headroom(trial)]
    if not result.has_headroom(best):
        yield "Caution", f"no trial leaves {headroom} free, and the winner comes nearest"
    elif faster := [
        trial.number for trial in tight if figures_of(trial).step_time_s < figures.step_time_s
    ]:
        yield "Tight", f"{_trials(faster)} ran faster, but with less than {headroom} free"
    if verdict.dropped:
        yield "Dropped", f"{_trials(verdict.dropped)}, which failed when run again"
    for trial in result.unmeasured[:MOST_UNMEASURED]:
        yield "Caution", _never_measured(result, trial)
    if others := result.unmeasured[MOST_UNMEASURED:]:
        yield "Caution", f"{_trials([trial.number for trial in others])} gave no figures either"


def _never_measured(result: SweepResult, trial: Trial) -> str:
    text = (
        f"{result.label(trial)} might win, but was never measured: trial {trial.number} ended as "
        f"{trial.outcome.status}. It was predicted at {trial.prediction.tokens_per_s_per_device:,.0f} tokens/s/device"
    )
    if trial.outcome.status == "timeout" and not trial.outcome.of_machine:
        return f"{text}. Resume with a longer trainer.timeout_s to run it again"
    return f"{text}. Fix the cause, and resume to run it again"


def _against_the_baseline(result: SweepResult, verdict: Verdict) -> Iterator[tuple[str, str]]:
    request, best, baseline = result.request, verdict.best.trial, result.baseline
    if baseline is None:
        own = (
            trial.outcome.status
            if trial.number in verdict.dropped or not trial.outcome.figures
            else "unlike"
            for trial in current_trials(result.trials)
            if (trial.model, trial.recipe) == (result.problem.model, request.baseline)
        )
        status = next(own, None)
        reasons = {
            None: f"there is no baseline whose time is {figures_of(best).time_evidence}",
            "ok": "yours failed when run again",
            "unlike": f"the time of yours is not {figures_of(best).time_evidence}",
        }
        yield "Speed-up", "unknown: " + reasons.get(status, f"yours ended as {status}")
        return
    name = "yours" if request.baseline else _plainest(result)
    lead = figures_of(best).step_time_s / figures_of(verdict.fastest.trial).step_time_s
    if verdict.keep_yours and lead > 1 + request.search.tolerance:
        yield (
            "Speed-up",
            f"unproven: trial {verdict.fastest.trial.number} ran {lead:.2f}x as fast as yours, but the noise is as "
            "large. Resume with a higher search.repeats to tell",
        )
    elif verdict.keep_yours:
        yield (
            "Speed-up",
            f"no trial is more than {format_share(request.search.tolerance)} better than yours",
        )
    elif baseline.number == best.number:
        yield "Speed-up", f"1.00x; the winner is the baseline, {name}"
    else:
        interval = (
            " ({:.2f}-{:.2f})".format(*verdict.speedup_interval) if verdict.speedup_interval else ""
        )
        evidence = f" ({figures_of(best).time_evidence})" * (
            figures_of(best).time_evidence != "measured"
        )
        yield (
            "Speed-up",
            f"{result.speedup:.2f}x{interval} over {result.label(baseline)}, {name}{evidence}",
        )
        if request.search.seeks_memory:
            yield (
                "Memory",
                f"{figures_of(best).peak_bytes / figures_of(baseline).peak_bytes:.2f}x its peak",
            )


def _plainest(result: SweepResult) -> str:
    """A plainer recipe that failed for another reason than memory may well fit."""
    assert result.baseline is not None
    complexity = result.request.complexity
    plainer = (
        trial
        for trial in current_trials(result.trials)
        if complexity(trial.recipe) < complexity(result.baseline.recipe)
    )
    return f"the simplest recipe that {'fits' if all(each.outcome.status == 'oom' for each in plainer) else 'finished'}"


def _trials(numbers: Sequence[int]) -> str:
    return f"trial{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
