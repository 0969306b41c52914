"""A sweep's page."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from autotune.display.report.page import Block, Cell, Commands, HtmlRow, Lines, Page, Table, Tile
from autotune.display.report.recipe import breakdown, findings
from autotune.display.report.trials import (
    finalists_table,
    prediction_charts,
    search_charts,
    trials_table,
)
from autotune.display.text.launch import launch_commands
from autotune.display.text.numerics import GATE_HEADERS, gate_cells, gate_lines, gates_of
from autotune.display.text.problem import describe
from autotune.display.text.reasons import effects, why_it_wins
from autotune.display.text.scope import unsearched_lines, untested_lines
from autotune.display.text.trials import closing_lines
from autotune.display.text.verdict import interval_of, stop_line, verdict_lines
from autotune.frameworks.launch import LAUNCH, launch_script
from autotune.frameworks.targets import TARGETS, why_not_exported
from autotune.schema.request import SearchSettings
from autotune.schema.result import CONFIDENCE, SweepResult, Verdict, figures_of
from autotune.schema.trial import Trial, current_trials
from autotune.schema.units import counted, format_bytes, format_seconds
from autotune.storage.folder import REPORT

KICKERS = {"winner": "Winner", "tie": "Winner, in a tie", "keep_yours": "Keep your recipe"}


def write_sweep_report(result: SweepResult) -> None:
    """Write the report into the sweep's folder."""
    sweep_page(result).write(result.out / REPORT)


def sweep_page(result: SweepResult) -> Page:
    """A sweep that is a test has no winner to show."""
    is_test = result.request.search.must_pass
    result = replace(result, verdict=None) if is_test else result
    verdict, best, count = (
        result.verdict,
        result.best,
        counted(len(current_trials(result.trials)), "trial"),
    )
    no_winner = ("Failed" if result.failed else "Passed so far") if is_test else "No winner"
    no_winner = (
        no_winner.removesuffix(" so far") if result.stop_reason == "exhausted" else no_winner
    )
    recipes = {
        "winner": best,
        "baseline": result.baseline if best and result.baseline != best else None,
    }
    shown = {
        kind: (result.problem_of(trial), trial.recipe) for kind, trial in recipes.items() if trial
    }
    return Page(
        subject=f"{describe(result.problem_of(best) if best else result.problem)}, in {result.problem.framework.name}.",
        kicker=f"{KICKERS[verdict.kind]}: trial {verdict.best.trial.number}"
        if verdict
        else no_winner,
        headline=result.label(best) if best else f"{len(result.ranked)} of {count} finished",
        tiles=list(_tiles(result, verdict)) if verdict else [],
        sections={
            "Why it wins" if verdict else "What happened": [Lines(list(_reasons(result, verdict)))],
            "Launch it": [Commands([*launch_commands(result, best), *_exported(result, best)])]
            if best
            else [],
            "The search": search_charts(result),
            "Which choices mattered": _choices(result) if best else [],
            "Where time and memory go": breakdown(shown) if best else [],
            "Predicted against measured": prediction_charts(result),
            "Sizing findings": findings(result.problem_of(best), best.recipe, result.trials)
            if best
            else [],
            "Quality gate": _gate(result),
            "Not searched or tested": [Lines([*unsearched_lines(result), *untested_lines(result)])],
            "Confirmation runs": [finalists_table(result, verdict)]
            if verdict and verdict.best.repeats
            else [],
            "Every trial": [trials_table(result)] if result.trials else [],
        },
    )


def _tiles(result: SweepResult, verdict: Verdict) -> Iterator[Tile]:
    figures, cluster = figures_of(verdict.best.trial), result.problem.cluster
    interval = f", {interval_of(verdict.best)} at {CONFIDENCE:.0%}" * bool(verdict.best.interval)
    yield Tile(
        f"{figures.tokens_per_s_per_device:,.0f}",
        "tokens/s/device",
        figures.time_evidence + interval,
    )
    if result.speedup and result.baseline and result.baseline != result.best:
        bounds = verdict.speedup_interval
        detail = figures.time_evidence + (
            f", {bounds[0]:.2f}-{bounds[1]:.2f} at {CONFIDENCE:.0%}" if bounds else ""
        )
        whose = "your recipe" if result.request.baseline else "the baseline"
        yield Tile(
            f"{result.speedup:.2f}x",
            f"{'over' if result.speedup >= 1 else 'the speed of'} {whose}",
            detail,
        )
    yield Tile(
        format_bytes(figures.peak_bytes),
        f"peak, of {format_bytes(cluster.memory_bytes)}",
        figures.memory_evidence,
    )
    yield Tile(
        f"{figures.mfu:.1%}",
        f"MFU, at {format_seconds(figures.step_time_s)} a step",
        figures.time_evidence,
    )


def _reasons(result: SweepResult, verdict: Verdict | None) -> Iterator[tuple[str, str]]:
    if verdict:
        (_, figures), *others = verdict_lines(result, verdict)
        yield "Winner", figures
        yield from others
        if why := why_it_wins(result):
            yield "Why", why
    if (objective := result.request.search.objective) != SearchSettings.objective:
        yield "Objective", ", then ".join(objective)
    so_far = f"Not finished: {counted(len(current_trials(result.trials)), 'trial')} so far."  # it may still be running
    yield "Search", so_far if result.stop_reason == "interrupted" else stop_line(result)
    yield from closing_lines(result)


def _exported(result: SweepResult, best: Trial) -> Iterator[tuple[str, str]]:
    """A reader of the page may not have the sweep's folder."""
    request = result.request.pinned_to(best.recipe, best.model)
    if request.stand_in and (target := TARGETS.get(request.problem.framework.name)):
        if refusal := why_not_exported(request, best.recipe):
            yield f"that will be refused. {refusal}", ""
        else:
            launch = target.export(request.run(best.recipe))
            yield (
                f"which writes this {LAUNCH}",
                launch_script(launch, f"For {target.release}.").strip(),
            )


def _choices(result: SweepResult) -> list[Block]:
    rows = [
        HtmlRow(
            [
                Cell(each.setting),
                Cell(each.value),
                Cell(each.other),
                *(
                    Cell("") if each.failure else Cell(f"{gain:+.1%}", gain)
                    for gain in (each.speed_gain, each.peak_gain)
                ),
                Cell(
                    (each.failure or each.evidence)
                    + f", trial {each.trial}" * (each.trial is not None)
                ),
                Cell("trial {}, {:+.1%}".format(*best), best[1])
                if (best := each.fastest_with_it)
                else Cell("none finished"),
            ]
        )
        for each in effects(result)
    ]
    caption = (
        "What changing one of the winner's choices does to it. Where a trial ran that very recipe, the two first runs "
        "are compared, noise and all. Otherwise the prior estimates both. The last column's trial may differ in other "
        "choices too."
    )
    return (
        [
            Table(
                [
                    "setting",
                    "winner",
                    "changed to",
                    "throughput",
                    "peak",
                    "evidence",
                    "fastest trial\nwith that value",
                ],
                rows,
                caption,
            )
        ]
        if rows
        else []
    )


def _gate(result: SweepResult) -> list[Block]:
    if not (gates := gates_of(result)):
        lossy = dict.fromkeys(
            choice for trial in result.trials for choice in trial.recipe.lossy_choices
        )
        unchecked = f"nothing checked what {', '.join(lossy)} does to the loss"
        return [
            Lines(
                [
                    (
                        "Not run",
                        unchecked
                        if lossy
                        else "no trial had a choice that changes what is learned",
                    )
                ]
            )
        ]
    rows = [
        HtmlRow(
            [Cell(label), *map(_figure_cell, gate_cells(gate)), Cell(gate.verdict)],
            "failed" * bool(gate.faults),
            gate.reason if gate.faults else "",
        )
        for label, gate in gates.items()
    ]
    return [Table(["choice", *GATE_HEADERS, "verdict"], rows), Lines(gate_lines(gates.values()))]


def _figure_cell(text: str) -> Cell:
    with suppress(ValueError):
        return Cell(text, float(text.split()[0].rstrip("%")))
    return Cell(text)
