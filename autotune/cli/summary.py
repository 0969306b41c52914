"""A sweep's result for people: the ranked table, the verdict, and what to type next."""

import shlex

from rich.table import Table

from autotune.cli.console import autotune_command, executable, new_table, plain_console, print_table, routing_of
from autotune.cli.evidence import evidence_lines
from autotune.cli.numerics import format_lines, print_gate
from autotune.cli.verdict import print_verdict
from autotune.results.folder import BEST_RUN
from autotune.schema.outcome import Trial, standing
from autotune.schema.result import SweepResult, figures_of
from autotune.schema.units import counted, format_bytes, format_seconds, format_share

STOP_REASONS = {
    "trials": "search.trials is reached",
    "time": "search.time_s leaves no time for another",
    "converged": "nothing untried is likely to gain more than {tolerance}",
    "exhausted": "no untried recipe is likely to fit",
    "interrupted": "interrupted",
    "error": "an error",
}
LONGER_RUN_STEPS = 100


def print_summary(result: SweepResult) -> None:
    console, verdict = plain_console(stderr=False), result.verdict
    if result.trials:
        print_table(console, _trials_table(result))
    reason = STOP_REASONS[result.stop_reason].format(tolerance=format_share(result.request.search.tolerance))
    if result.stop_reason == "exhausted" and any(trial.gate and trial.gate.faults for trial in result.trials):
        reason += " and to pass the quality gate"
    is_test, count = result.request.search.must_pass, len(standing(result.trials))
    if not is_test or result.stop_reason != "exhausted":
        console.print(f"Stopped after {counted(count, 'trial')}: {reason}.")
    print_gate(console, result)
    if is_test:
        passed = count - len(result.failed)
        console.print(f"Passed:   {passed} of {counted(count, 'trial')}", style="red" if result.failed else "green")
    elif verdict is not None:
        print_verdict(console, result, verdict)
    for heading, text in (*format_lines(result), *evidence_lines(result)):
        console.print(f"{heading + ':' * bool(heading):<10}{text}")
    if routing := next(filter(None, map(routing_of, result.request.problems)), None):
        console.print(f"Routing:  {routing}")
    console.print(f"Results:  {result.out}")
    console.print("\nNext:", style="bold")
    for purpose, command in _next_commands(result):
        console.print(f"  # {purpose}", style="dim")
        console.print(f"  {command}")


def _trials_table(result: SweepResult) -> Table:
    headers = "trial", "recipe", "tokens/s\n/device", "step", "spread", "MFU", "peak", "evidence", ""
    table = new_table(*headers, text=["recipe", ""])
    baseline = result.baseline and result.baseline.number
    is_test = result.request.search.must_pass
    for trial in sorted(result.ranked, key=lambda each: each.number if is_test else 0):
        remarks = {
            "yours" if result.request.baseline else "baseline": trial.number == baseline and not is_test,
            "emulated": result.problem.emulates(trial.recipe),
            "pruned": trial.outcome.status == "pruned",
            "tight": not result.has_headroom(trial),
        }
        remark = ", ".join(word for word, holds in remarks.items() if holds)
        table.add_row(str(trial.number), result.label(trial), *_cells(trial), remark)
    for trial in result.failed:
        outcome = trial.outcome
        needed = [*[""] * 3, format_bytes(outcome.needed_bytes)] if outcome.needed_bytes else [""] * 4
        table.add_row(
            str(trial.number), result.label(trial), outcome.status, *needed, outcome.memory_evidence, style="red"
        )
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
        figures.evidence,
    ]


def _train_purpose(best: Trial) -> str:
    return (
        "train the winner for longer" if best.outcome.trainer == "full" else "measure the winner, on the whole cluster"
    )


def _next_commands(result: SweepResult) -> list[tuple[str, str]]:
    autotune = autotune_command()
    out, cluster = shlex.quote(str(result.out)), result.problem.cluster
    commands = [("compare the trials in MLflow", f"{autotune} ui")]
    if result.stop_reason == "interrupted":
        commands.append(("resume", f"{autotune} sweep {out}"))
    if result.stop_reason == "time":
        commands.append(("go on without a time limit", f"{autotune} sweep {out} search.time_s=null"))
    if result.stop_reason in ("trials", "converged"):
        further = (
            f"search.trials={2 * len(standing(result.trials))}"
            + " search.tolerance=0" * result.request.search.stops_by_itself
        )
        commands.append(("search further", f"{autotune} sweep {out} {further}"))
    if result.best is not None and not result.request.search.must_pass:
        nodes = (
            "--standalone"
            if cluster.nodes == 1
            else f"--nnodes {cluster.nodes} --rdzv-backend c10d --rdzv-endpoint HOST:29400"
        )
        torchrun = f"{executable('torchrun')} {nodes} --nproc-per-node {cluster.devices_on_a_node}"
        commands += [
            (_train_purpose(result.best), f"{autotune} train {out} trainer.steps={LONGER_RUN_STEPS}"),
            (
                "or without Ray" + (", on every node" if cluster.nodes > 1 else ""),
                f"{torchrun} -m autotune.trainers {shlex.quote(str(result.out / BEST_RUN))} --steps {LONGER_RUN_STEPS}",
            ),
            ("write its launch; --to torchtitan, megatron, deepspeed or transformers", f"{autotune} export {out}"),
        ]
    return commands
