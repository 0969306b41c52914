"""Print a sweep's summary: the ranked trials, the details, and last a short verdict."""

from collections.abc import Iterable

from rich.console import Console

from autotune.display.terminal.console import (
    autotune_command,
    executable,
    new_console,
    new_table,
    print_line,
    print_next,
    print_table,
)
from autotune.display.terminal.recipe_table import RECIPE, print_recipe_table
from autotune.display.text.launch import NextCommand, config_dir_flag, launch_commands
from autotune.display.text.lessons import lesson_commands, lesson_lines
from autotune.display.text.lines import Line
from autotune.display.text.numerics import (
    GATE_HEADERS,
    gate_cells,
    gate_lines,
    gates_of,
    rejected_lines,
)
from autotune.display.text.paths import shown_path
from autotune.display.text.recipes import trial_name, trial_names
from autotune.display.text.section import TextTable
from autotune.display.text.speeds import INTERVAL_HEADER, interval_cell, pooling_caption
from autotune.display.text.trials import TRIAL_HEADERS, footnote_lines, remarks_on, trial_cells
from autotune.display.text.verdict import (
    count_trials,
    describe_winner,
    detail_lines,
    may_hide_a_gain,
    stop_sentence,
    verdict_lines,
    winner_figures,
)
from autotune.schema.result import SweepResult, Verdict
from autotune.schema.trial import Trial, current_trials, figures_of
from autotune.schema.units import format_bytes
from autotune.storage.folder import REPORT

HEADING_WIDTH = 10
# A terminal that is too narrow for the table of trials loses these columns, in this order.
SPARE_COLUMNS = "spread", "step", "MFU"
STYLES_BY_PLACE = {"winner": "bold green", "tie": "green"}


def print_summary(result: SweepResult) -> None:
    """Print the result of `autotune sweep`. One with `search.must_pass` is a test: nothing wins."""
    console = new_console()
    is_test = result.request.search.must_pass
    verdict = None if is_test else result.verdict
    if result.trials:
        _print_trials(console, result)
    if caption := pooling_caption(result):
        console.print(caption, style="dim")
    if not is_test or result.stop_reason != "exhausted":
        console.print(stop_sentence(result))
    _print_gate(console, result)
    if verdict:
        if verdict.front:
            print_recipe_table(console, _front_table(result, verdict.front))
        _print_lines(console, detail_lines(result, verdict))
    _print_lines(console, footnote_lines(result))
    _print_lines(console, lesson_lines(result))

    next_command, *others = _commands(result)
    if others:
        print_next(console, others, title="Other commands")
    console.print()
    if verdict:
        _print_verdict(console, result, verdict)
    elif is_test:
        passed = f"{len(result.ranked)} of {count_trials(result)}"
        heading = "Trained" if result.request.gate.train_rejected else "Passed"
        _print_lines(console, [(heading, passed)], "red" if result.failed else "green")
    elif result.set_apart and not result.rivals:
        _print_lines(console, [("Winner", "none, since the quality gate rejected each trial")])
    _print_ending(console, result, next_command)


def _print_lines(console: Console, lines: Iterable[Line], style: str | None = None) -> None:
    """Print lines, wrapped on a terminal. In a file each stays whole, to be searched for."""
    for heading, text in lines:
        if console.is_terminal:
            print_line(console, heading, text, style, HEADING_WIDTH)
        else:
            _print_unwrapped(console, heading, text, style)


def _print_unwrapped(console: Console, heading: str, text: str, style: str | None = None) -> None:
    lead = f"{heading}:" if heading else ""
    console.print(f"{lead:<{HEADING_WIDTH}}{text}", style=style)


def _print_trials(console: Console, result: SweepResult) -> None:
    """Print the table of trials, with as many columns as the console has room for."""
    finished = result.ranked
    if result.request.search.must_pass:
        finished = sorted(finished, key=lambda trial: trial.number)
    trials = [*finished, *result.failed]
    spare = list(SPARE_COLUMNS)
    if all(figures_of(trial).evidence == "measured" for trial in finished):
        spare.insert(1, "evidence")
    shared, names = trial_names(result, trials)
    rows = [
        [str(trial.number), name, *trial_cells(result, trial), remarks_on(result, trial)]
        for trial, name in zip(trials, names, strict=True)
    ]
    headers = "trial", RECIPE, *TRIAL_HEADERS, ""
    table = TextTable(headers=headers, rows=rows, text_columns=(RECIPE, ""))
    styles = [_trial_style(result, trial) for trial in trials]
    print_recipe_table(console, table, styles=styles, spare=spare)
    if shared:
        console.print(shared)


def _trial_style(result: SweepResult, trial: Trial) -> str | None:
    return STYLES_BY_PLACE.get(result.place_of(trial) or "") if trial.outcome.figures else "red"


def _print_gate(console: Console, result: SweepResult) -> None:
    gates = gates_of(result)
    if not gates:
        return
    table = new_table("quality gate", *GATE_HEADERS, "", text=["quality gate", ""])
    for label, gate in gates.items():
        table.add_row(label, *gate_cells(gate), gate.verdict, style="red" if gate.faults else None)
    print_table(console, table)
    _print_lines(console, [*rejected_lines(result), *gate_lines(result)])


def _front_table(result: SweepResult, front: Iterable[Trial]) -> TextTable:
    headers = "Pareto\nfront", RECIPE, "tokens/s\n/device", INTERVAL_HEADER, "peak"
    rows = [
        [
            str(trial.number),
            trial_name(result, trial),
            f"{figures_of(trial).tokens_per_s_per_device:,.0f}",
            interval_cell(result, trial),
            format_bytes(figures_of(trial).peak_bytes),
        ]
        for trial in front
    ]
    return TextTable(headers=headers, rows=rows, text_columns=[RECIPE])


def _print_verdict(console: Console, result: SweepResult, verdict: Verdict) -> None:
    _print_lines(console, [("Winner", describe_winner(result, verdict))], "bold green")
    _print_lines(console, [("", winner_figures(result, verdict))])
    _print_lines(console, verdict_lines(result, verdict))


def _print_ending(console: Console, result: SweepResult, next_command: NextCommand) -> None:
    """Print where the results are and what to type. Neither is wrapped, so both can be pasted."""
    report = result.out / REPORT
    if report.is_file():
        _print_unwrapped(console, "Report", shown_path(report))
    else:
        _print_unwrapped(console, "Results", shown_path(result.out))
    purpose, command = next_command
    _print_unwrapped(console, "Next", f"# {purpose}")
    _print_unwrapped(console, "", command, "bold")


def _commands(result: SweepResult) -> list[NextCommand]:
    """Return the commands that the user may want, the likeliest first."""
    autotune = autotune_command()
    search = result.request.search
    out = shown_path(result.out)
    flag = config_dir_flag(result)
    resume = f"{autotune} sweep {out}"
    commands = []
    if result.stop_reason == "interrupted":
        commands.append(("resume", resume + flag))
    elif result.verdict and may_hide_a_gain(result, result.verdict):
        more = f"{resume} search.repeats={max(2, 2 * search.repeats)}"
        commands.append(("repeat more, to see whether the faster recipe really is", more + flag))
    if result.best is not None and not search.must_pass:
        torchrun = executable("torchrun")
        commands += launch_commands(result, result.best, autotune=autotune, torchrun=torchrun)
    commands += lesson_commands(result, autotune)
    commands.append(("compare the trials in MLflow", f"{autotune} ui {out}"))
    if result.stop_reason == "time":
        commands.append(("go on without a time limit", f"{resume} search.time_s=null{flag}"))
    elif result.stop_reason == "gpu_hours" and search.gpu_hours:
        more = f"{resume} search.gpu_hours={2 * search.gpu_hours:g}"
        commands.append(("go on with twice the budget", more + flag))
    elif result.stop_reason in ("trials", "converged"):
        further = f"{resume} search.trials={2 * len(current_trials(result.trials))}"
        if search.stops_by_itself:
            further += " search.tolerance=0"
        commands.append(("search further", further + flag))
    return commands
