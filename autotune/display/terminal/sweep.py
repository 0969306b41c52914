"""Print a sweep's summary: the ranked trials, the verdict, and what to type next."""

import shlex
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from autotune.display.terminal.console import (
    autotune_command,
    executable,
    new_console,
    new_table,
    print_next,
    print_table,
)
from autotune.display.text.launch import NextCommand, launch_commands
from autotune.display.text.lines import Line
from autotune.display.text.numerics import GATE_HEADERS, gate_cells, gate_lines, gates_of
from autotune.display.text.trials import TRIAL_HEADERS, footnote_lines, remarks_on, trial_cells
from autotune.display.text.verdict import (
    INTERVAL_HEADER,
    count_trials,
    describe_winner,
    interval_cell,
    stop_sentence,
    verdict_lines,
    winner_figures,
)
from autotune.schema.result import Finalist, SweepResult, Verdict
from autotune.schema.trial import current_trials, figures_of
from autotune.schema.units import format_bytes
from autotune.storage.folder import REPORT


def print_summary(result: SweepResult) -> None:
    """Print the result of `autotune sweep`. One with `search.must_pass` is a test: nothing wins."""
    console = new_console()
    is_test = result.request.search.must_pass
    if result.trials:
        print_table(console, _trials_table(result))
    if not is_test or result.stop_reason != "exhausted":
        console.print(stop_sentence(result))
    _print_gate(console, result)
    if is_test:
        passed = f"{len(result.ranked)} of {count_trials(result)}"
        _print_unwrapped(console, [("Passed", passed)], "red" if result.failed else "green")
    elif result.verdict is not None:
        _print_verdict(console, result, result.verdict)
    _print_unwrapped(console, [*footnote_lines(result), ("Results", str(result.out))])
    report = result.out / REPORT
    if report.is_file():
        _print_unwrapped(console, [("Report", str(report))])
    print_next(console, _next_commands(result))


def _print_unwrapped(console: Console, lines: Iterable[Line], style: str | None = None) -> None:
    for heading, text in lines:
        lead = f"{heading}:" if heading else ""
        console.print(f"{lead:<10}{text}", style=style)


def _trials_table(result: SweepResult) -> Table:
    finished = result.ranked
    if result.request.search.must_pass:
        finished = sorted(finished, key=lambda trial: trial.number)
    table = new_table("trial", "recipe", *TRIAL_HEADERS, "", text=["recipe", ""])
    for trial in (*finished, *result.failed):
        table.add_row(
            str(trial.number),
            result.label(trial),
            *trial_cells(trial),
            remarks_on(result, trial),
            style=None if trial.outcome.figures else "red",
        )
    return table


def _print_gate(console: Console, result: SweepResult) -> None:
    gates = gates_of(result)
    if not gates:
        return
    table = new_table("quality gate", *GATE_HEADERS, "", text=["quality gate", ""])
    for label, gate in gates.items():
        table.add_row(label, *gate_cells(gate), gate.verdict, style="red" if gate.faults else None)
    print_table(console, table)
    _print_unwrapped(console, gate_lines(gates.values()))


def _print_verdict(console: Console, result: SweepResult, verdict: Verdict) -> None:
    if verdict.best.repeats:
        print_table(console, _finalists_table(result, "finalist", verdict.finalists))
    if verdict.front:
        front = [Finalist(trial=trial) for trial in verdict.front]
        print_table(console, _finalists_table(result, "Pareto\nfront", front))
    _print_unwrapped(console, [("Winner", describe_winner(result, verdict))], "bold green")
    _print_unwrapped(console, [("", winner_figures(result, verdict))])
    _print_unwrapped(console, verdict_lines(result, verdict))


def _finalists_table(result: SweepResult, title: str, finalists: Sequence[Finalist]) -> Table:
    has_repeats = any(finalist.repeats for finalist in finalists)
    headers = [title, "recipe", "tokens/s\n/device"]
    if has_repeats:
        headers += [INTERVAL_HEADER, "repeats"]
    table = new_table(*headers, "peak", text=["recipe"])
    for finalist in finalists:
        trial, figures = finalist.trial, figures_of(finalist.trial)
        cells = [str(trial.number), result.label(trial), f"{figures.tokens_per_s_per_device:,.0f}"]
        if has_repeats:
            speeds = " ".join(f"{speed:,.0f}" for speed in finalist.repeats)
            cells += [interval_cell(finalist), speeds]
        table.add_row(*cells, format_bytes(figures.peak_bytes))
    return table


def _next_commands(result: SweepResult) -> list[NextCommand]:
    autotune = autotune_command()
    search = result.request.search
    out = shlex.quote(str(result.out))
    resume = f"{autotune} sweep {out}"
    commands = [("compare the trials in MLflow", f"{autotune} ui {out}")]
    if result.stop_reason == "interrupted":
        commands.append(("resume", resume))
    elif result.stop_reason == "time":
        commands.append(("go on without a time limit", f"{resume} search.time_s=null"))
    elif result.stop_reason in ("trials", "converged"):
        further = f"{resume} search.trials={2 * len(current_trials(result.trials))}"
        if search.stops_by_itself:
            further += " search.tolerance=0"
        commands.append(("search further", further))
    if result.best is not None and not search.must_pass:
        torchrun = executable("torchrun")
        commands += launch_commands(result, result.best, autotune=autotune, torchrun=torchrun)
    return commands
