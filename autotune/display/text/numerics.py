"""A sweep's formats: the quality gate, what stayed in BF16, and what was emulated."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from autotune.schema.gate import CAVEAT, GateResult
from autotune.schema.lossy_choices import choice_label
from autotune.schema.problem import Problem
from autotune.schema.quantised import kept_in_bf16
from autotune.schema.recipe import Recipe
from autotune.schema.result import SweepResult

EMULATED = "real numerics, but the time says nothing of a device that has the format"
GATE_HEADERS = (
    "loss",
    "over\nfp32",
    "fp32's\nspread",
    "allowed",
    "gradient\nangle",
    "SNR",
    "clipped",
)


def gates_of(result: SweepResult) -> dict[str, GateResult]:
    """By the choice that each judged."""
    return {
        f"{result.request.shape_label(trial.model)} {choice_label(trial.recipe)}".strip(): trial.gate
        for trial in result.trials
        if trial.gate
    }


def gate_lines(gates: Iterable[GateResult]) -> list[tuple[str, str]]:
    return [*(("Gate", each) for each in dict.fromkeys(map(_method, gates))), ("", CAVEAT)]


def gate_cells(gate: GateResult) -> list[str]:
    if (figures := gate.figures) is None:
        return ["diverged", *["-"] * 6]
    return [
        f"{figures.loss:.4f}",
        f"{figures.loss_gap:+.4f}",
        f"{figures.reference_spread:.4f}",
        f"{figures.allowed_gap:.4f}",
        f"{figures.angle_degrees:.1f} deg",
        "exact" if figures.snr_db is None else f"{figures.snr_db:.1f} dB",
        f"{figures.clipped_share:.2%}",
    ]


def _method(gate: GateResult) -> str:
    settings, stand_in = gate.settings, gate.stand_in
    subject = (
        f"{stand_in.name} ({stand_in.parameters:,} parameters) stood in"
        if stand_in
        else "the model itself"
    )
    return f"{settings.steps} steps of {gate.tokens_per_step:,} tokens, beside {settings.seeds} seeds of fp32; {subject}"


def format_lines(result: SweepResult) -> Iterator[tuple[str, str]]:
    """Of the trials that ran."""
    ran = [
        (result.problem_of(trial), trial.recipe) for trial in result.trials if trial.outcome.figures
    ]
    formats_by_kept: dict[str, dict[str, None]] = defaultdict(dict)
    for problem, recipe in ran:
        if kept := kept_text(problem, recipe):
            formats_by_kept[kept][recipe.format_name + f" with tp{recipe.tp}" * (recipe.tp > 1)] = (
                None
            )
    for kept, formats in formats_by_kept.items():
        yield "In BF16", f"under {', '.join(formats)}: {kept}"
    if emulated := dict.fromkeys(
        recipe.format_name for problem, recipe in ran if problem.emulates(recipe)
    ):
        yield "Emulated", f"{', '.join(emulated)}: {EMULATED}"


def kept_text(problem: Problem, recipe: Recipe) -> str:
    return "; ".join(
        f"{', '.join(names)} ({reason})" for reason, names in kept_in_bf16(problem, recipe).items()
    )
