"""A sweep's result for people: the ranked table, the winner, and what to type next."""

import shlex

from rich.console import Console
from rich.table import Table

from autotune.cli.console import autotune_command, executable, new_table, plain_console, print_table
from autotune.results.folder import BEST_RUN
from autotune.schema.outcome import Trial
from autotune.schema.result import SweepResult, figures_of
from autotune.schema.units import counted, format_bytes, format_seconds

STOP_REASONS = {
    "trials": "search.trials is reached",
    "exhausted": "no untried recipe is predicted to fit",
    "interrupted": "interrupted",
    "error": "an error",
}
LONGER_RUN_STEPS = 100


def print_summary(result: SweepResult) -> None:
    console = plain_console(stderr=False)
    if result.trials:
        print_table(console, _table(result))
    console.print(f"Stopped after {counted(len(result.trials), 'trial')}: {STOP_REASONS[result.stop_reason]}.")
    _print_winner(console, result)
    console.print(f"Results:  {result.out}")
    console.print("\nNext:", style="bold")
    for purpose, command in _next_commands(result):
        console.print(f"  # {purpose}", style="dim")
        console.print(f"  {command}")


def _table(result: SweepResult) -> Table:
    headers = "trial", "recipe", "tokens/s\n/device", "step", "spread", "MFU", "peak", "evidence"
    table = new_table(*headers, text=["recipe"])
    best, baseline = result.best, result.baseline
    for trial in result.ranked:
        label = trial.recipe.label + (" (baseline)" if trial is baseline else "")
        table.add_row(str(trial.number), label, *_cells(trial), style="bold green" if trial is best else None)
    for trial in result.trials:
        if trial.outcome.status != "ok":
            table.add_row(str(trial.number), trial.recipe.label, trial.outcome.status, style="red")
    return table


def _cells(trial: Trial) -> list[str]:
    figures = figures_of(trial)
    spread_s = figures.step_time_spread_s
    return [
        f"{figures.tokens_per_s_per_device:,.0f}",
        format_seconds(figures.step_time_s),
        "-" if spread_s is None else f"{spread_s / figures.step_time_s:.1%}",
        f"{figures.mfu:.1%}",
        format_bytes(figures.peak_bytes),
        "/".join(dict.fromkeys([figures.time_evidence, figures.memory_evidence])),
    ]


def _print_winner(console: Console, result: SweepResult) -> None:
    best, baseline = result.best, result.baseline
    if best is None or baseline is None:
        return
    figures = figures_of(best)
    console.print(f"Winner:   {best.recipe.label} (trial {best.number})", style="bold green")
    console.print(
        f"          {figures.tokens_per_s_per_device:,.0f} tokens/s/device, peak {format_bytes(figures.peak_bytes)} of "
        f"{format_bytes(result.problem.cluster.memory_bytes)}, {figures.time_evidence} on {best.outcome.device_name}"
    )
    # A plainer recipe that failed for another reason than memory may well fit.
    intricacy = result.problem.intricacy
    plainer = (trial for trial in result.trials if intricacy(trial.recipe) < intricacy(baseline.recipe))
    plainest = (
        f"the plainest recipe that {'fits' if all(each.outcome.status == 'oom' for each in plainer) else 'finished'}"
    )
    if best is baseline:
        console.print(f"Speed-up: 1.00x; the baseline, {plainest}, is the fastest")
    else:
        console.print(f"Speed-up: {result.speedup:.2f}x over {baseline.recipe.label}, {plainest}")
    if close := result.too_close_to_call:
        numbers = ", ".join(str(trial.number) for trial in close)
        console.print(f"Close:    trial{'s' * (len(close) > 1)} {numbers}, within the spread of the step times")


def _next_commands(result: SweepResult) -> list[tuple[str, str]]:
    autotune = autotune_command()
    out, cluster = shlex.quote(str(result.out)), result.problem.cluster
    commands = [("compare the trials in MLflow", f"{autotune} ui")]
    if result.stop_reason == "interrupted":
        commands.append(("resume", f"{autotune} sweep {out}"))
    if result.stop_reason == "trials":
        commands.append(("search further", f"{autotune} sweep {out} search.trials={2 * len(result.trials)}"))
    if result.best is not None:
        nodes = (
            "--standalone"
            if cluster.nodes == 1
            else f"--nnodes {cluster.nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29400"
        )
        torchrun = f"{executable('torchrun')} {nodes} --nproc-per-node {cluster.devices_on_a_node}"
        commands += [
            ("train the winner for longer", f"{autotune} train {out} trainer.steps={LONGER_RUN_STEPS}"),
            (
                "or without Ray" + (", on every node" if cluster.nodes > 1 else ""),
                f"{torchrun} -m autotune.trainers {shlex.quote(str(result.out / BEST_RUN))} --steps {LONGER_RUN_STEPS}",
            ),
        ]
    return commands
