"""What `plan`, `explain` and `shape` all print."""

from collections.abc import Iterable, Sequence
from textwrap import TextWrapper

from rich.console import Console

from autotune.display.terminal.console import describe, plain_console
from autotune.display.text.predictions import SPEED_HEADER as SPEED_HEADER
from autotune.display.text.predictions import doubt_lines, training_figures
from autotune.display.text.predictions import fit_cell as fit_cell
from autotune.display.text.predictions import speed_cell as speed_cell
from autotune.frameworks.legality import broken_limit
from autotune.frameworks.native.limits import beyond_the_trainer, untrainable
from autotune.frameworks.targets import why_not_exported
from autotune.planning.estimate import Estimate
from autotune.priors.findings import Finding
from autotune.schema.problem import Problem
from autotune.schema.request import Request
from autotune.schema.units import format_bytes

LABEL_WIDTH = 11
WIDEST_TEXT = 120


def notes_without_history(request: Request) -> list[str]:
    unused = [
        "search.history is not used here: these figures are the prior's own. `plan` and `sweep` use it."
    ]
    return [*request.notes, *unused * bool(request.search.history)]


def notes_on_export(request: Request, estimate: Estimate) -> list[str]:
    reason = why_not_exported(request, estimate.recipe)
    return [f"This recipe has no export. {reason}"] if reason else []


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        plain_console(stderr=True).print(f"note: {note}", style="yellow")


def print_problem(console: Console, problem: Problem) -> None:
    console.print(f"{describe(problem)}, in {problem.framework.name}.")


def print_line(console: Console, label: str, text: str, style: str | None = None) -> None:
    lead = f"{label}:" * bool(label)
    width = min(console.width, WIDEST_TEXT)
    wrapper = TextWrapper(
        width,
        lead.ljust(LABEL_WIDTH),
        " " * LABEL_WIDTH,
        break_long_words=False,
        break_on_hyphens=False,
    )
    console.print(wrapper.fill(text), style=style)


def print_training(console: Console, estimate: Estimate) -> None:
    figures, tokens = training_figures(estimate), estimate.problem.job.tokens
    words = {"days": "{} days", "cost": "a cost of {}", "kWh": "{} kWh at the devices' rated power"}
    parts = [
        words.get(name, "a cost of {} a billion tokens").format(figure)
        for name, figure in figures.items()
    ]
    if parts:
        print_line(
            console, "Training", (f"{tokens:.3g} tokens take " if tokens else "") + ", ".join(parts)
        )


def print_offload(console: Console, estimate: Estimate) -> None:
    cluster = estimate.problem.cluster
    for name, need, room in (
        ("host_memory", estimate.host_bytes, cluster.host_memory_bytes),
        ("disk", estimate.disk_bytes, cluster.disk_bytes),
    ):
        if need:
            limit = (
                f"of cluster.{name}={format_bytes(room)}"
                if room
                else f"(set cluster.{name} to check it)"
            )
            for tier in cluster.host_tiers if name == "host_memory" else ():
                limit += f" and {tier.name}'s {format_bytes(tier.capacity_bytes)}"
            print_line(console, "Offload", f"each node holds {format_bytes(need)} {limit}")


def print_findings(console: Console, findings: Sequence[Finding]) -> None:
    for index, finding in enumerate(findings):
        print_line(console, "" if index else "Findings", f"{finding.message} [{finding.rule}]")


def print_trials(console: Console, estimate: Estimate) -> None:
    if estimate.problem.framework.built_in and (settings := untrainable(estimate.problem)):
        print_line(console, "Trials", f"`autotune sweep` cannot run {' or '.join(settings)}")
    elif estimate.problem.framework.built_in and (fields := beyond_the_trainer(estimate.recipe)):
        print_line(
            console, "Trials", f"`autotune sweep` cannot run this recipe's {', '.join(fields)}"
        )
    elif refusal := broken_limit(estimate.problem, estimate.recipe):
        print_line(console, "Trials", f"`autotune sweep` cannot run this recipe. There, {refusal}")


def print_doubts(console: Console, estimates: Sequence[Estimate]) -> None:
    for label, text in doubt_lines(estimates):
        print_line(console, label, text)
