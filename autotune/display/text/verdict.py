"""Put a sweep's verdict into words: why it stopped, which recipe won, and what to change."""

from collections.abc import Iterator, Sequence

from autotune.display.text.collectives import quantised_collectives_lines
from autotune.display.text.evidence import evidence_of
from autotune.display.text.lines import Line
from autotune.display.text.recipes import trial_name
from autotune.display.text.speeds import describe_speed, speedup_certainty
from autotune.display.text.tuned import edit_lines, observed_lines, suggestion_lines, training_lines
from autotune.frameworks.transformers.settings import changes_training
from autotune.frameworks.vocabulary import (
    field_in_words,
    typed_in_words,
    uses_tool_keys,
    value_in_words,
)
from autotune.schema.comparable import speed_remark, why_set_apart
from autotune.schema.lossy_choices import lossy_settings
from autotune.schema.recipe import EXTRA_PREFIX, as_typed
from autotune.schema.result import SweepResult, Verdict
from autotune.schema.trial import Trial, current_trials, figures_of
from autotune.schema.units import counted, format_bytes, format_share

# This many unmeasured trials get a line each, and the rest share one.
MOST_UNMEASURED_NAMED = 3
STOP_REASONS = {
    "trials": "search.trials is reached",
    "time": "search.time_s leaves no time for another",
    "gpu_hours": "search.gpu_hours leaves none for another",
    "converged": "no other is expected to gain enough to be worth its device time",
    "exhausted": "it has tried every recipe that is likely to fit",
    "failing": "trial after trial fails with the same error",
    "interrupted": "interrupted",
    "error": "an error",
}


def stop_sentence(result: SweepResult) -> str:
    """Return the sentence that says when and why the search stopped."""
    reason = STOP_REASONS[result.stop_reason]
    gate_rejected_some = any(trial.is_rejected for trial in result.failed)
    if result.stop_reason == "exhausted" and gate_rejected_some:
        reason += " and to pass the quality gate"
    return f"Stopped after {count_trials(result)}: {reason}."


def count_trials(result: SweepResult) -> str:
    """Return the number of trials in words. A proxy that a full trial replaced does not count."""
    return counted(len(current_trials(result.trials)), "trial")


def describe_winner(result: SweepResult, verdict: Verdict) -> str:
    """Return the winner's label and its trial's number."""
    best = verdict.best.trial
    winner = f"{trial_name(result, best)} (trial {best.number})"
    return f"keep yours, {winner}" if verdict.keep_yours else winner


def winner_figures(result: SweepResult, verdict: Verdict) -> str:
    """Return the winner's speed and peak memory, with their evidence."""
    best = verdict.best.trial
    capacity = result.problem.cluster.memory_in_words
    peak = f"peak {format_bytes(figures_of(best).peak_bytes)} of {capacity}"
    return f"{describe_speed(result, best)}, {peak}, {evidence_of(result.request, best)}"


def verdict_lines(result: SweepResult, verdict: Verdict) -> Iterator[Line]:
    """Yield how the winner compares with the other trials, and what to change to get it."""
    best = verdict.best.trial
    yield from _baseline_lines(result, verdict)
    yield from _rival_lines(verdict)
    if result.tuned:
        yield from edit_lines(result.tuned.edits)
        is_timed = result.request.trainer.capabilities.times_steps
        yield from training_lines(result.tuned, is_timed=is_timed)
    elif result.changes:
        yield "Change", ", ".join(_describe_changes(result, best))
    for caution in _cautions(result, best):
        yield "Caution", caution


def _describe_changes(result: SweepResult, best: Trial) -> Iterator[str]:
    problem = result.problem_of(best)
    for key, values in result.changes.items():
        old, new = (value_in_words(problem, key, value, best.recipe) for value in values)
        yield f"{field_in_words(problem, key)} {old} -> {new}"


def detail_lines(result: SweepResult, verdict: Verdict) -> Iterator[Line]:
    """Yield what else is known of the winner, and of the trials that could not be judged."""
    best = verdict.best.trial
    cluster = result.problem.cluster
    if cost := cluster.cost_per_billion_tokens(figures_of(best).tokens_per_s_per_device):
        price = f"{cluster.price_per_device_hour:g} a device-hour"
        remark = speed_remark(result.problem, best.recipe.technique)
        yield "Cost", f"{cost:,.2f} for a billion tokens, at {price}{remark}"
    if result.tuned:
        yield from suggestion_lines(result.problem, result.tuned)
    yield from observed_lines(result, best)
    yield from _tight_lines(result, best)
    yield from quantised_collectives_lines(
        (result.problem_of(trial), trial.recipe) for trial in result.trials
    )
    if verdict.dropped:
        yield "Dropped", f"{_name_trials(verdict.dropped)}, which failed when run again"
    yield from _unmeasured_lines(result)
    for trial in result.failed:
        if trial.outcome.status == "rejected" and trial.outcome.observed:
            yield "Rejected", f"trial {trial.number}. {trial.outcome.message}"


def _rival_lines(verdict: Verdict) -> Iterator[Line]:
    """Yield the trials that may be as fast as the winner, and why it was preferred."""
    if verdict.tied:
        yield "Tie", f"with {_name_trials(verdict.tied)}, within the noise; {_tie_break(verdict)}"
    if not verdict.unconfirmed:
        return
    trials = _name_trials(verdict.unconfirmed)
    if verdict.best.repeats:
        yield "Unsure", f"{trials} may be as fast, but that is from a single run: not confirmed"
    elif figures_of(verdict.best.trial).time_evidence == "predicted":
        yield "Unsure", f"the prediction for {trials} is as fast; {_tie_break(verdict)}"
    else:
        text = f"{trials} may be as fast, but no repeats confirm it; {_tie_break(verdict)}"
        yield "Unsure", text


def _tie_break(verdict: Verdict) -> str:
    """Return why the winner was preferred to the trials that may be as fast."""
    if verdict.keep_yours:
        return "yours needs no change"
    if verdict.best == verdict.fastest:
        return "the winner has the best figure"
    return "the winner needs less memory than the fastest"


def _cautions(result: SweepResult, best: Trial) -> Iterator[str]:
    model_changes = [key for key in result.changes if key.startswith("model.")]
    lossy_choices = _new_lossy_choices(result, best)
    lossy = [*(typed_in_words(result.problem, choice) for choice in lossy_choices), *model_changes]
    if lossy:
        text = f"{', '.join(lossy)} changes what is learned"
        if best.model != result.problem.model:
            text += f"; it has {best.model.parameters:,} parameters"
        if lossy_choices and not best.gate:
            text += "; the quality gate did not check it"
        yield text
    mfu = figures_of(best).mfu
    if best.outcome.launched and result.problem.cluster.platform != "cpu" and mfu > 1:
        yield (
            f"an MFU of {mfu:.0%} is impossible: "
            "a step of the script does less work than the job describes"
        )
    if reason := why_set_apart(result.problem, best.recipe.technique):
        yield f"{best.recipe.technique} {reason}"
    if not result.has_headroom(best):
        yield f"no trial leaves {_headroom(result)} free, and the winner comes nearest"
    if best.model.approximate:
        yield f"the model is approximate: {best.model.approximate}"


def _new_lossy_choices(result: SweepResult, best: Trial) -> list[str]:
    """Return the winner's lossy settings, without those that the user's own command has too."""
    baseline = result.request.baseline
    if baseline is None or not result.request.trainer.capabilities.edits_command:
        return lossy_settings(best.recipe, result.problem)
    choices = [
        choice for choice in best.recipe.lossy_choices if choice not in baseline.lossy_choices
    ]
    if best.recipe.precision != baseline.precision and not choices:
        choices.append(f"precision={best.recipe.precision}")
    for name, value in best.recipe.extra:
        if (name, value) not in baseline.extra and changes_training(name, value):
            switch = EXTRA_PREFIX + name if uses_tool_keys(result.problem) else name
            choices.append(f"{switch}={as_typed(value)}")
    return choices


def _headroom(result: SweepResult) -> str:
    return f"search.headroom={format_share(result.request.search.headroom)}"


def _tight_lines(result: SweepResult, best: Trial) -> Iterator[Line]:
    if not result.has_headroom(best):
        return
    best_s = figures_of(best).time_per_batch_s
    faster = [
        trial.number
        for trial in result.rivals
        if not result.has_headroom(trial) and figures_of(trial).time_per_batch_s < best_s
    ]
    if faster:
        text = f"{_name_trials(faster)} looked faster, but left less than {_headroom(result)} free"
        yield "Tight", text


def _unmeasured_lines(result: SweepResult) -> Iterator[Line]:
    for trial in result.unmeasured[:MOST_UNMEASURED_NAMED]:
        yield "Caution", _describe_unmeasured(result, trial)
    others = [trial.number for trial in result.unmeasured[MOST_UNMEASURED_NAMED:]]
    if others:
        yield "Caution", f"{_name_trials(others)} gave no figures either"


def _describe_unmeasured(result: SweepResult, trial: Trial) -> str:
    outcome = trial.outcome
    text = (
        f"{trial_name(result, trial)} might win, but was never measured: "
        f"trial {trial.number} ended as {outcome.status}. "
        f"It was predicted at {trial.prediction.tokens_per_s_per_device:,.0f} tokens/s/device"
    )
    if result.request.trainer.capabilities.edits_command:
        text += f". {outcome.message.rstrip('.')}"
    if outcome.status == "timeout" and not outcome.of_machine:
        return f"{text}. Resume with a longer trainer.timeout_s to run it again"
    return f"{text}. Fix the cause, and resume to run it again"


def _baseline_lines(result: SweepResult, verdict: Verdict) -> Iterator[Line]:
    best, baseline = verdict.best.trial, result.baseline
    if baseline is None:
        yield "Speed-up", f"unknown: {_why_no_baseline(result, verdict)}"
    elif verdict.keep_yours:
        yield "Speed-up", _why_keep_yours(result, verdict)
    elif baseline.number == best.number:
        yield "Speed-up", f"1.00x; the winner is the baseline, {_name_baseline(result, baseline)}"
    else:
        yield "Speed-up", _describe_speedup(result, verdict, baseline)
        if result.request.search.seeks_memory:
            ratio = figures_of(best).peak_bytes / figures_of(baseline).peak_bytes
            yield "Memory", f"{ratio:.2f}x its peak"


def _why_no_baseline(result: SweepResult, verdict: Verdict) -> str:
    evidence = figures_of(verdict.best.trial).time_evidence
    for trial in current_trials(result.trials):
        if (trial.model, trial.recipe) != (result.problem.model, result.request.baseline):
            continue
        if trial in result.set_apart:
            return "yours is not ranked with the winner"
        if trial.outcome.figures and trial.number not in verdict.dropped:
            return f"the time of yours is not {evidence}"
        if trial.outcome.status == "ok":
            return "yours failed when run again"
        return f"yours ended as {trial.outcome.status}"
    return f"there is no baseline whose time is {evidence}"


def may_hide_a_gain(result: SweepResult, verdict: Verdict) -> bool:
    """Return whether only the noise keeps the user's recipe ahead of one that ran much faster."""
    return verdict.keep_yours and _lead_of_fastest(verdict) > 1 + result.request.search.tolerance


def _lead_of_fastest(verdict: Verdict) -> float:
    best, fastest = figures_of(verdict.best.trial), figures_of(verdict.fastest.trial)
    return best.time_per_batch_s / fastest.time_per_batch_s


def _why_keep_yours(result: SweepResult, verdict: Verdict) -> str:
    if may_hide_a_gain(result, verdict):
        return (
            f"unproven: trial {verdict.fastest.trial.number} ran {_lead_of_fastest(verdict):.2f}x "
            "as fast as yours, but the noise is as large"
        )
    return (
        f"no trial is more than {format_share(result.request.search.tolerance)} better than yours"
    )


def _describe_speedup(result: SweepResult, verdict: Verdict, baseline: Trial) -> str:
    text = f"{result.speedup:.2f}x"
    if certainty := speedup_certainty(result, baseline):
        text += f" ({certainty})"
    text += f" over {trial_name(result, baseline)}, {_name_baseline(result, baseline)}"
    if verdict.best.repeats and not result.standing_of(baseline).repeats:
        text += " (run once)"
    evidence = figures_of(verdict.best.trial).time_evidence
    if evidence != "measured":
        text += f" ({evidence})"
    return text


def _name_baseline(result: SweepResult, baseline: Trial) -> str:
    if result.request.baseline:
        return "yours"
    complexity = result.request.complexity
    simpler = [
        trial
        for trial in current_trials(result.trials)
        if complexity(trial.recipe) < complexity(baseline.recipe) and trial not in result.set_apart
    ]
    # A simpler recipe that failed for another reason than memory may well fit.
    if all(trial.outcome.status == "oom" for trial in simpler):
        return "the simplest recipe that fits"
    return "the simplest recipe that finished"


def _name_trials(numbers: Sequence[int]) -> str:
    noun = "trials" if len(numbers) > 1 else "trial"
    return f"{noun} {', '.join(map(str, sorted(numbers)))}"
