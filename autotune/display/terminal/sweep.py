"""A sweep's result for people: the ranked table, the verdict, and what to type next."""

import shlex

from rich.table import Table

from autotune.display.terminal.console import (
    autotune_command,
    executable,
    new_table,
    plain_console,
    print_table,
)
from autotune.display.terminal.verdict import print_gate, print_lines, print_verdict
from autotune.display.text.launch import launch_commands
from autotune.display.text.trials import TRIAL_HEADERS, closing_lines, remarks_on, trial_cells
from autotune.display.text.verdict import STOP_REASONS as STOP_REASONS
from autotune.display.text.verdict import stop_line
from autotune.schema.result import SweepResult
from autotune.schema.trial import current_trials
from autotune.schema.units import counted
from autotune.storage.folder import REPORT


def print_summary(result: SweepResult) -> None:
    console, verdict = plain_console(stderr=False), result.verdict
    if result.trials:
        print_table(console, _trials_table(result))
    is_test, count = result.request.search.must_pass, len(current_trials(result.trials))
    if not is_test or result.stop_reason != "exhausted":
        console.print(stop_line(result))
    print_gate(console, result)
    if is_test:
        passed = count - len(result.failed)
        console.print(
            f"Passed:   {passed} of {counted(count, 'trial')}",
            style="red" if result.failed else "green",
        )
    elif verdict is not None:
        print_verdict(console, result, verdict)
    print_lines(console, [*closing_lines(result), ("Results", str(result.out))])
    if (report := result.out / REPORT).is_file():
        print_lines(console, [("Report", str(report))])
    console.print("\nNext:", style="bold")
    for purpose, command in _next_commands(result):
        console.print(f"  # {purpose}", style="dim")
        console.print(f"  {command}")


def _trials_table(result: SweepResult) -> Table:
    table = new_table("trial", "recipe", *TRIAL_HEADERS, "", text=["recipe", ""])
    in_order = sorted(
        result.ranked, key=lambda each: each.number if result.request.search.must_pass else 0
    )
    for trial in (*in_order, *result.failed):
        cells = (
            str(trial.number),
            result.label(trial),
            *trial_cells(trial),
            remarks_on(result, trial),
        )
        table.add_row(*cells, style=None if trial.outcome.figures else "red")
    return table


def _next_commands(result: SweepResult) -> list[tuple[str, str]]:
    autotune = autotune_command()
    out = shlex.quote(str(result.out))
    commands = [("compare the trials in MLflow", f"{autotune} ui {out}")]
    if result.stop_reason == "interrupted":
        commands.append(("resume", f"{autotune} sweep {out}"))
    if result.stop_reason == "time":
        commands.append(
            ("go on without a time limit", f"{autotune} sweep {out} search.time_s=null")
        )
    if result.stop_reason in ("trials", "converged"):
        further = (
            f"search.trials={2 * len(current_trials(result.trials))}"
            + " search.tolerance=0" * result.request.search.stops_by_itself
        )
        commands.append(("search further", f"{autotune} sweep {out} {further}"))
    if result.best is not None and not result.request.search.must_pass:
        commands += launch_commands(
            result, result.best, autotune=autotune, torchrun=executable("torchrun")
        )
    return commands
