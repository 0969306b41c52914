"""Print the lines about an estimate that `plan`, `explain` and `shape` have in common."""

from collections.abc import Sequence

from rich.console import Console

from autotune.display.terminal.console import print_line, print_lines
from autotune.display.text.duration import duration_lines, time_and_interval
from autotune.display.text.lines import under_heading
from autotune.display.text.predictions import training_figures
from autotune.frameworks.legality import broken_limit
from autotune.frameworks.native.limits import beyond_the_trainer, untrainable
from autotune.planning.estimate import Estimate
from autotune.priors.findings import Finding
from autotune.schema.units import format_bytes, rounded

TRAINING_PHRASES = {
    "days": "{}",
    "cost": "a cost of {}",
    "kWh": "{} kWh at the devices' rated power",
    "cost/Gtoken": "a cost of {} a billion tokens",
}


def print_training(console: Console, estimate: Estimate) -> None:
    """Print the time, cost and energy of the whole training run, if any of them is known."""
    figures = training_figures(estimate)
    figures.pop("deadline", None)  # It has a line of its own.
    if not figures:
        return
    if estimate.duration:
        time, interval = time_and_interval(estimate.duration)
        figures["days"] = f"{time} ({interval})"
    text = ", ".join(TRAINING_PHRASES[name].format(figure) for name, figure in figures.items())
    if tokens := estimate.problem.job.tokens:
        count = rounded(tokens) if tokens < 1e9 else f"{tokens:.3g}"
        text = f"{count} tokens take {text}"
    print_line(console, "Training", text + estimate.speed_remark)
    if estimate.duration:
        print_lines(console, duration_lines(estimate.duration))


def print_offload(console: Console, estimate: Estimate) -> None:
    """Print how much of a node's memory and disk the recipe offloads to."""
    cluster = estimate.problem.cluster
    if estimate.host_bytes:
        text = _node_use(estimate.host_bytes, "cluster.host_memory", cluster.host_memory_bytes)
        for tier in cluster.host_tiers:
            text += f" and {tier.name}'s {format_bytes(tier.capacity_bytes)}"
        print_line(console, "Offload", text)
    if estimate.disk_bytes:
        text = _node_use(estimate.disk_bytes, "cluster.disk", cluster.disk_bytes)
        print_line(console, "Offload", text)


def _node_use(used_bytes: float, setting: str, capacity_bytes: float | None) -> str:
    used = f"each node holds {format_bytes(used_bytes)}"
    if capacity_bytes:
        return f"{used} of {setting}={format_bytes(capacity_bytes)}"
    return f"{used} (set {setting} to check it)"


def print_findings(console: Console, findings: Sequence[Finding], estimate: Estimate) -> None:
    """Print each of the estimate's sizing findings, with the name of its rule."""
    texts = [f"{finding.message} [{finding.rule}]" for finding in findings]
    if texts and estimate.correction:
        texts.append("these gains are the prior's own, which search.history does not correct")
    print_lines(console, under_heading("Findings", texts))


def print_trial_limits(console: Console, estimate: Estimate) -> None:
    """Print why no trial could run the recipe, if that is so."""
    if what := _what_trials_cannot_run(estimate):
        print_line(console, "Trials", f"`autotune sweep` cannot run {what}")


def _what_trials_cannot_run(estimate: Estimate) -> str | None:
    problem, recipe = estimate.problem, estimate.recipe
    if problem.framework.built_in:
        if settings := untrainable(problem):
            return " or ".join(settings)
        if fields := beyond_the_trainer(recipe):
            return f"this recipe's {', '.join(fields)}"
    if refusal := broken_limit(problem, recipe):
        return f"this recipe. There, {refusal}"
    return None
