"""Build a sweep's page."""

from collections.abc import Iterator
from dataclasses import replace

from autotune.display.report.page import Commands, Content, Lines, Page, Tile
from autotune.display.report.recipe import breakdown_section, findings_section
from autotune.display.report.trial_charts import prediction_section, search_section
from autotune.display.report.trial_tables import (
    confirmation_section,
    effects_section,
    gate_section,
    trials_section,
)
from autotune.display.text.launch import NextCommand, launch_commands
from autotune.display.text.lessons import lesson_commands, lesson_lines
from autotune.display.text.lines import Line
from autotune.display.text.numerics import rejected_lines
from autotune.display.text.problem import problem_sentence
from autotune.display.text.reasons import why_it_wins
from autotune.display.text.recipes import trial_name
from autotune.display.text.scope import unsearched_lines, untested_lines
from autotune.display.text.speeds import (
    count_repeats,
    interval_cell,
    is_within_noise,
    speedup_certainty,
)
from autotune.display.text.trials import footnote_lines
from autotune.display.text.verdict import (
    count_trials,
    detail_lines,
    stop_sentence,
    verdict_lines,
    winner_figures,
)
from autotune.frameworks.launch import LAUNCH, launch_script
from autotune.frameworks.legality import why_not_exported
from autotune.frameworks.targets import target_of
from autotune.schema.comparable import speed_remark
from autotune.schema.request import SearchSettings
from autotune.schema.result import CONFIDENCE, SweepResult, Verdict
from autotune.schema.trial import Trial, figures_of
from autotune.schema.units import format_bytes, format_seconds
from autotune.storage.folder import REPORT

KICKERS = {"winner": "Winner", "tie": "Winner, in a tie", "keep_yours": "Keep your recipe"}


def write_sweep_report(result: SweepResult) -> None:
    """Write the report into the sweep's folder."""
    sweep_page(result).write(result.out / REPORT)


def sweep_page(result: SweepResult) -> Page:
    """Return the page of a sweep. One with `search.must_pass` is a test, and shows no winner."""
    if result.request.search.must_pass:
        result = replace(result, verdict=None)
    verdict = result.verdict
    if verdict is None:
        return Page(
            subject=problem_sentence(result.problem),
            kicker=_kicker_without_winner(result),
            headline=f"{len(result.ranked)} of {count_trials(result)} finished",
            tiles=[],
            sections=_sections(result),
        )
    best = verdict.best.trial
    return Page(
        subject=problem_sentence(result.problem_of(best)),
        kicker=f"{KICKERS[verdict.kind]}: trial {best.number}",
        headline=trial_name(result, best),
        tiles=list(_tiles(result, verdict)),
        sections=_sections(result),
    )


def _kicker_without_winner(result: SweepResult) -> str:
    if not result.request.search.must_pass:
        return "No winner"
    if result.failed:
        return "Failed"
    passed = "Trained" if result.request.gate.train_rejected else "Passed"
    return passed if result.stop_reason == "exhausted" else f"{passed} so far"


def _sections(result: SweepResult) -> dict[str, list[Content]]:
    summary_title = "Why it wins" if result.verdict else "What happened"
    return {
        summary_title: [Lines(list(_summary_lines(result)))],
        "Launch it": _launch_section(result),
        "What the search learned": _lessons_section(result),
        "The search": search_section(result),
        "Which choices mattered": effects_section(result),
        "Where time and memory go": _winner_breakdown(result),
        "Predicted against measured": prediction_section(result),
        "Sizing findings": _winner_findings(result),
        "Quality gate": gate_section(result),
        "Not searched or tested": [Lines([*unsearched_lines(result), *untested_lines(result)])],
        "Confirmation runs": confirmation_section(result),
        "Every trial": trials_section(result),
    }


def _tiles(result: SweepResult, verdict: Verdict) -> Iterator[Tile]:
    best, baseline = verdict.best.trial, result.baseline
    figures = figures_of(best)
    detail: str = figures.time_evidence
    if figures.time_evidence != "predicted":
        detail += f", {count_repeats(result, best)}"
    if verdict.best.interval:
        detail += f", {interval_cell(result, best)} at {CONFIDENCE:.0%}"
    unit = f"tokens/s/device{speed_remark(result.problem, best.recipe.technique)}"
    yield Tile(f"{figures.tokens_per_s_per_device:,.0f}", unit, detail)
    if result.speedup and baseline and baseline != best:
        yield _speedup_tile(result, baseline, result.speedup)
    capacity = result.problem.cluster.memory_in_words
    yield Tile(format_bytes(figures.peak_bytes), f"peak, of {capacity}", figures.memory_evidence)
    step = format_seconds(figures.step_time_s)
    yield Tile(f"{figures.mfu:.1%}", f"MFU, at {step} a step", figures.time_evidence)


def _speedup_tile(result: SweepResult, baseline: Trial, speedup: float) -> Tile:
    details = [speedup_certainty(result, baseline)]
    if not is_within_noise(result, baseline):
        details.insert(0, figures_of(baseline).time_evidence)
    relation = "over" if speedup >= 1 else "the speed of"
    name = "your recipe" if result.request.baseline else "the baseline"
    return Tile(f"{speedup:.2f}x", f"{relation} {name}", ", ".join(filter(None, details)))


def _summary_lines(result: SweepResult) -> Iterator[Line]:
    if result.verdict:
        yield "Winner", winner_figures(result, result.verdict)
        yield from verdict_lines(result, result.verdict)
        if why := why_it_wins(result):
            yield "Why", why
        yield from detail_lines(result, result.verdict)
    objective = result.request.search.objective
    if objective != SearchSettings.objective:
        yield "Objective", ", then ".join(objective)
    if result.stop_reason == "interrupted":  # It may also still be running.
        yield "Search", f"Not finished: {count_trials(result)} so far."
    else:
        yield "Search", stop_sentence(result)
    yield from rejected_lines(result)
    yield from footnote_lines(result)


def _launch_section(result: SweepResult) -> list[Content]:
    if result.best is None:
        return []
    commands = [*launch_commands(result, result.best), *_export_preview(result, result.best)]
    return [Commands(commands)]


def _lessons_section(result: SweepResult) -> list[Content]:
    if not result.lessons:
        return []
    blocks: list[Content] = [Lines(lesson_lines(result))]
    if commands := lesson_commands(result):
        blocks.append(Commands(commands))
    return blocks


def _export_preview(result: SweepResult, best: Trial) -> list[NextCommand]:
    """Return the script that `export` would write, since a reader may lack the sweep's folder."""
    request = result.request.pinned_to(best.recipe, best.model)
    target = target_of(request.problem.framework)
    if not (request.stand_in or request.problem.trials_in_transformers) or target is None:
        return []
    if refusal := why_not_exported(request, best.recipe):
        return [(f"that will be refused. {refusal}", "")]
    launch = target.export(request.run_to_export(best.recipe))
    script = launch_script(launch, f"For {target.release}.")
    return [(f"which writes this {LAUNCH}", script.strip())]


def _winner_breakdown(result: SweepResult) -> list[Content]:
    best, baseline = result.best, result.baseline
    if best is None:
        return []
    recipes = {"winner": (result.problem_of(best), best.recipe)}
    if baseline and baseline != best:
        recipes["baseline"] = result.problem_of(baseline), baseline.recipe
    return breakdown_section(recipes)


def _winner_findings(result: SweepResult) -> list[Content]:
    if result.best is None:
        return []
    return findings_section(result.problem_of(result.best), result.best.recipe, result.trials)
