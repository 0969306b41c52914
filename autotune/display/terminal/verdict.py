"""A sweep's verdict on the terminal: the quality gate, the finalists and the winner."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from autotune.display.terminal.console import new_table, print_table
from autotune.display.text.numerics import GATE_HEADERS, gate_cells, gate_lines, gates_of
from autotune.display.text.verdict import INTERVAL, interval_of, verdict_lines, winner_of
from autotune.schema.result import Finalist, SweepResult, Verdict, figures_of
from autotune.schema.units import format_bytes


def print_verdict(console: Console, result: SweepResult, verdict: Verdict) -> None:
    if verdict.best.repeats:
        print_table(console, _table(result, "finalist", verdict.finalists))
    if verdict.front:
        print_table(
            console,
            _table(result, "Pareto\nfront", [Finalist(trial=trial) for trial in verdict.front]),
        )
    console.print(f"Winner:   {winner_of(result, verdict)}", style="bold green")
    print_lines(console, verdict_lines(result, verdict))


def print_gate(console: Console, result: SweepResult) -> None:
    if gates := gates_of(result):
        table = new_table("quality gate", *GATE_HEADERS, "", text=["quality gate", ""])
        for label, gate in gates.items():
            table.add_row(
                label, *gate_cells(gate), gate.verdict, style="red" if gate.faults else None
            )
        print_table(console, table)
        print_lines(console, gate_lines(gates.values()))


def print_lines(console: Console, lines: Iterable[tuple[str, str]]) -> None:
    for heading, text in lines:
        console.print(f"{heading + ':' * bool(heading):<10}{text}")


def _table(result: SweepResult, title: str, rows: Sequence[Finalist]) -> Table:
    repeated = any(each.repeats for each in rows)
    table = new_table(
        title,
        "recipe",
        "tokens/s\n/device",
        *[INTERVAL, "repeats"] * repeated,
        "peak",
        text=["recipe"],
    )
    for each in rows:
        figures = figures_of(each.trial)
        of_repeats = [interval_of(each), " ".join(f"{speed:,.0f}" for speed in each.repeats)]
        table.add_row(
            str(each.trial.number),
            result.label(each.trial),
            f"{figures.tokens_per_s_per_device:,.0f}",
            *of_repeats * repeated,
            format_bytes(figures.peak_bytes),
        )
    return table
