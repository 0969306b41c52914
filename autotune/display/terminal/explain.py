"""Print an explanation: memory and time as bars, then the sizing findings."""

from collections.abc import Callable

from rich.console import Console

from autotune.display.terminal.console import (
    new_console,
    new_table,
    print_line,
    print_lines,
    print_table,
)
from autotune.display.terminal.estimates import (
    print_findings,
    print_offload,
    print_training,
    print_trial_limits,
)
from autotune.display.text.crash import (
    answer_lines,
    crash_lines,
    measured_parts,
    measured_remarks,
)
from autotune.display.text.predictions import caveat_lines, evidence_sentence, fit_cell, speed_cell
from autotune.display.text.problem import problem_sentence
from autotune.frameworks.vocabulary import recipe_in_words, settings_in_words, uses_tool_keys
from autotune.planning.diagnosis import Diagnosis
from autotune.planning.explain import Explanation
from autotune.priors.account import Account
from autotune.schema.units import format_bytes, format_seconds

BAR_WIDTH = 40
EIGHTHS = " ▏▎▍▌▋▊▉"
# A part that is a smaller share of the whole gets no bar.
SMALLEST_SHARE = 0.0005


def print_explanation(explanation: Explanation) -> None:
    """Print the result of `autotune explain`."""
    console = new_console()
    estimate = explanation.estimate
    problem, recipe = estimate.problem, estimate.recipe
    console.print(problem_sentence(problem))
    derived = f"dp={problem.dp(recipe)} and accumulation_steps={problem.accumulation_steps(recipe)}"
    stated = f"{recipe_in_words(problem, recipe)}, with {derived}."
    if uses_tool_keys(problem):  # Those keys have the accumulation steps.
        stated = f"{recipe_in_words(problem, recipe)}."
    if explanation.diagnosis:
        console.print(f"{stated}\n")
        _print_crash(console, explanation, explanation.diagnosis)
        return
    console.print(f"{stated} {evidence_sentence([estimate])}\n")

    _print_memory(console, explanation)
    _print_memory_advice(console, explanation)
    console.print()

    if recipe.pp > 1:
        _print_stages(console, explanation.account)

    _print_time(console, explanation)
    print_training(console, estimate)
    print_trial_limits(console, estimate)
    print_lines(console, caveat_lines([estimate]))
    console.print()

    if explanation.fixes:  # The sizing rules are about speed, which is not yet the question.
        _print_answer(console, explanation)
    elif explanation.findings:
        print_findings(console, explanation.findings, estimate)
    else:
        print_line(console, "Findings", "no sizing rule has a fix that gains and fits")


def _print_crash(console: Console, explanation: Explanation, diagnosis: Diagnosis) -> None:
    print_lines(console, crash_lines(diagnosis))
    console.print()
    if memory := diagnosis.crash.memory:
        capacity = format_bytes(memory.capacity_bytes)
        print_line(console, "Measured", f"at the crash, by the log, of {capacity}", "bold")
        _print_bars(console, measured_parts(memory), memory.capacity_bytes, format_bytes)
        print_lines(console, measured_remarks(memory))
        console.print()
    if not diagnosis.crash.is_on_the_host:
        _print_memory(console, explanation, "Predicted")
        console.print()
    _print_answer(console, explanation)


def _print_answer(console: Console, explanation: Explanation) -> None:
    *reasons, advice = answer_lines(explanation)
    print_lines(console, reasons)
    print_line(console, *advice, "bold green")


def _print_memory(console: Console, explanation: Explanation, heading: str = "Memory") -> None:
    estimate, account = explanation.estimate, explanation.account
    is_pipelined = estimate.recipe.pp > 1
    capacity_bytes = account.fullest.limit_bytes
    peak = f"peak {format_bytes(estimate.prediction.peak_bytes)}"
    if is_pipelined:
        peak += f" on stage {account.stages.index(account.fullest)}"
    summary = f"{peak}, of {format_bytes(capacity_bytes)}: {fit_cell(estimate)}"
    print_line(console, heading, summary, "bold")
    sizes_bytes = account.fullest.memory_bytes | {"context": account.context_bytes}
    _print_bars(console, sizes_bytes, capacity_bytes, format_bytes)
    print_offload(console, estimate)


def _print_memory_advice(console: Console, explanation: Explanation) -> None:
    estimate = explanation.estimate
    if explanation.fixes:
        return
    if in_backward := explanation.in_backward:
        settings: dict[str, bool | None] = {"recipe.optimizer_in_backward": True}
        if estimate.problem.job.grad_clip is not None:
            settings = {"job.grad_clip": None} | settings
        overrides = settings_in_words(estimate.problem, settings)
        peak = format_bytes(in_backward.prediction.peak_bytes)
        print_line(console, "Tip", f"{overrides} would peak at {peak}")
    if estimate.prediction.fit_probability < 0.5:
        print_line(console, "Too large", "`autotune plan` finds the recipes that fit")


def _print_time(console: Console, explanation: Explanation) -> None:
    estimate = explanation.estimate
    step_time_s = estimate.prediction.step_time_s
    speed = f"{speed_cell(estimate)} tokens/s/device, MFU {estimate.mfu:.1%}{estimate.speed_remark}"
    print_line(console, "Time", f"step {format_seconds(step_time_s)}, {speed}", "bold")
    _print_bars(console, explanation.account.time_s, step_time_s, format_seconds)
    precision = "fp32" if estimate.emulates_format else estimate.recipe.precision
    ideal = (
        f"the speed of light is {format_seconds(explanation.speed_of_light_s)}, "
        f"the model's FLOPs at the dense {precision} peak. "
        f"This takes {1 / estimate.mfu:.1f}x as long"
    )
    print_line(console, "Ideal", ideal)


def _print_bars(
    console: Console, parts: dict[str, float], whole: float, format_part: Callable[[float], str]
) -> None:
    full_scale = max(whole, *parts.values())
    for name, part in parts.items():
        if part >= SMALLEST_SHARE * whole:
            bar = _bar(console, eighths=round(8 * BAR_WIDTH * part / full_scale))
            row = f"  {name:<13}{format_part(part):>11}{part / whole:>6.0%}  {bar}"
            console.print(row.rstrip())


def _bar(console: Console, *, eighths: int) -> str:
    """Return a bar that is so many eighths of a character long, in ASCII if need be."""
    blocks, remainder = divmod(eighths, 8)
    if console.encoding.startswith("utf"):
        return "█" * blocks + EIGHTHS[remainder]
    return "#" * blocks


def _print_stages(console: Console, account: Account) -> None:
    print_line(console, "Stages", "the time is of one micro-batch, forward and backward", "bold")
    headers = ("stage", "device", "layers", "recomputed", "in flight", "peak", "memory", "time")
    table = new_table(*headers, text=["device"])
    for number, stage in enumerate(account.stages):
        table.add_row(
            str(number),
            stage.device,
            str(stage.layers),
            str(stage.recomputed_layers),
            f"{stage.micro_batches_in_flight:.3g}",
            format_bytes(stage.peak_bytes),
            format_bytes(stage.limit_bytes),
            format_seconds(stage.micro_batch_s),
        )
    print_table(console, table)
