"""An explanation for people: memory and time as bars, then the findings."""

from collections.abc import Callable
from itertools import groupby

from rich.console import Console

from autotune.display.terminal.console import plain_console
from autotune.display.terminal.estimates import (
    fit_cell,
    print_doubts,
    print_findings,
    print_line,
    print_offload,
    print_problem,
    print_training,
    print_trials,
    speed_cell,
)
from autotune.planning.explain import Explanation
from autotune.priors.account import Account
from autotune.schema.units import counted, format_bytes, format_seconds

BAR_WIDTH = 40
EIGHTHS = " ▏▎▍▌▋▊▉"
SMALLEST_SHARE = 0.0005


def print_explanation(explanation: Explanation) -> None:
    console, estimate, account = (
        plain_console(stderr=False),
        explanation.estimate,
        explanation.account,
    )
    problem, recipe, prediction = estimate.problem, estimate.recipe, estimate.prediction
    print_problem(console, problem)
    batches = f"dp={problem.dp(recipe)} and accumulation_steps={problem.accumulation_steps(recipe)}"
    console.print(f"{estimate.label}, with {batches}. Every figure is predicted.\n")

    limit_bytes, stage = problem.cluster.memory_bytes, account.stages.index(account.fullest)
    where = f" on stage {stage}" * (recipe.pp > 1)
    peak = f"peak {format_bytes(prediction.peak_bytes)}{where}, of {format_bytes(limit_bytes)}"
    print_line(console, "Memory", f"{peak}: {fit_cell(estimate)}", "bold")
    sizes = account.fullest.memory_bytes | {"context": account.context_bytes}
    _print_bars(console, sizes, limit_bytes, format_bytes)
    if recipe.pp > 1:
        _print_stages(console, account)
    print_offload(console, estimate)
    if leaner := explanation.in_backward:
        unclipped = "job.grad_clip=null " * (estimate.problem.job.grad_clip is not None)
        peak = format_bytes(leaner.prediction.peak_bytes)
        print_line(
            console, "Tip", f"{unclipped}recipe.optimizer_in_backward=true would peak at {peak}"
        )
    if prediction.fit_probability < 0.5:
        print_line(console, "Too large", "`autotune plan` finds the recipes that fit")

    console.print()
    step = f"step {format_seconds(prediction.step_time_s)}, {speed_cell(estimate)} tokens/s/device"
    print_line(console, "Time", f"{step}, MFU {estimate.mfu:.1%}", "bold")
    _print_bars(console, account.time_s, prediction.step_time_s, format_seconds)
    precision = "fp32" if estimate.emulated else recipe.precision
    light = f"{format_seconds(explanation.speed_of_light_s)}, the model's FLOPs at the dense {precision} peak"
    print_line(
        console,
        "Ideal",
        f"the speed of light is {light}. This takes {1 / estimate.mfu:.1f}x as long",
    )
    print_training(console, estimate)
    print_trials(console, estimate)
    print_doubts(console, [estimate])

    console.print()
    print_findings(console, explanation.findings)
    if not explanation.findings:
        print_line(console, "Findings", "no sizing rule has a fix that gains and fits")


def _print_bars(
    console: Console, parts: dict[str, float], whole: float, shown: Callable[[float], str]
) -> None:
    full_scale = max(whole, *parts.values())
    for name, part in parts.items():
        if part >= SMALLEST_SHARE * whole:
            blocks, eighths = divmod(round(8 * BAR_WIDTH * part / full_scale), 8)
            bar = (
                "█" * blocks + EIGHTHS[eighths]
                if console.encoding.startswith("utf")
                else "#" * blocks
            )
            console.print(f"  {name:<13}{shown(part):>11}{part / whole:>6.0%}  {bar}".rstrip())


def _print_stages(console: Console, account: Account) -> None:
    """Runs of stages with as many layers are shown as one."""
    for _, run in groupby(
        enumerate(account.stages),
        key=lambda pair: (pair[1].layers, pair[0] == len(account.stages) - 1),
    ):
        numbers, stages = zip(*run, strict=True)
        span = f"stages {numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else f"stage {numbers[0]}"
        peaks = " to ".join(
            dict.fromkeys(format_bytes(stage.peak_bytes) for stage in (stages[0], stages[-1]))
        )
        print_line(
            console,
            "" if numbers[0] else "Stages",
            f"{span}: {counted(stages[0].layers, 'layer')}, peak {peaks}",
        )
