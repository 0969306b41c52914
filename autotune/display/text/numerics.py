"""Describe a sweep's number formats: the quality gate, what stayed in BF16, what was emulated."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from autotune.display.text.lines import Line, under_heading
from autotune.frameworks.vocabulary import choice_in_words
from autotune.schema.comparable import NEEDS_MORE_STEPS, emulates_technique, needs_more_steps
from autotune.schema.gate import GateResult, caveat_for
from autotune.schema.lossy_choices import choice_of
from autotune.schema.problem import Problem
from autotune.schema.quantised import kept_in_bf16
from autotune.schema.recipe import Recipe
from autotune.schema.result import SweepResult

EMULATED = "real numerics, but the time says nothing of a device that has the format"
EMULATED_TECHNIQUE = "real numerics, but the time is the emulation's, and no speed is claimed"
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
    """Return the quality gate's results, by the label of the lossy choice that each judged."""
    gates = {}
    for trial in result.trials:
        if trial.gate:
            choice = choice_in_words(result.problem, choice_of(trial.recipe, result.problem))
            label = f"{result.request.shape_label(trial.model)} {choice}"
            gates[label.strip()] = trial.gate
    return gates


def rejected_lines(result: SweepResult) -> list[Line]:
    """Return the checks that each choice failed, if one that the gate rejected still had a trial.

    A trial that did not run gave the reason as it ended.
    """
    if not any(trial.is_rejected for trial in result.set_apart):
        return []
    labels_by_checks: dict[str, list[str]] = defaultdict(list)
    for label, gate in gates_of(result).items():
        if gate.faults:
            labels_by_checks[", ".join(gate.faults_by_check)].append(label)
    texts = [f"for {checks}: {', '.join(labels)}" for checks, labels in labels_by_checks.items()]
    if any("angle" in checks or "SNR" in checks for checks in labels_by_checks):
        limits = result.request.gate
        texts.append(
            f"the gradient's limits are gate.max_angle_degrees={limits.max_angle_degrees:g} "
            f"and gate.min_snr_db={limits.min_snr_db:g}"
        )
    return list(under_heading("Rejected", texts))


def gate_lines(result: SweepResult) -> list[Line]:
    """Return how the sweep's gates were run, and what they cannot show."""
    gates = gates_of(result)
    lines = [("Gate", method) for method in dict.fromkeys(map(_gate_method, gates.values()))]
    if labels := [label for label, gate in gates.items() if gate.by_loss_alone]:
        text = "judged by the loss alone, with no gradient compared with fp32's"
        lines.append(("", f"{', '.join(labels)}: {text}"))
    caveats = [caveat_for(trial.recipe.technique) for trial in result.trials if trial.gate]
    return [*lines, *(("", caveat) for caveat in dict.fromkeys(caveats))]


def gate_cells(gate: GateResult) -> list[str]:
    """Return a gate's figures in the order of GATE_HEADERS."""
    figures = gate.figures
    if figures is None:
        return ["diverged", *("-" for _ in GATE_HEADERS[1:])]
    of_the_loss = [
        f"{figures.loss:.4f}",
        f"{figures.loss_gap:+.4f}",
        f"{figures.reference_spread:.4f}",
        f"{figures.allowed_gap:.4f}",
    ]
    if gate.by_loss_alone:
        return [*of_the_loss, "-", "-", "-"]
    return [
        *of_the_loss,
        f"{figures.angle_degrees:.1f} deg",
        "exact" if figures.snr_db is None else f"{figures.snr_db:.1f} dB",
        f"{figures.clipped_share:.2%}",
    ]


def _gate_method(gate: GateResult) -> str:
    if gate.stand_in:
        model = f"{gate.stand_in.name} ({gate.stand_in.parameters:,} parameters) stood in"
    else:
        model = "the model itself"
    return (
        f"{gate.settings.steps} steps of {gate.tokens_per_step:,} tokens, "
        f"beside {gate.settings.seeds} seeds of fp32; {model}"
    )


def format_lines(result: SweepResult) -> Iterator[Line]:
    """Yield what the finished trials kept in BF16, and which of their formats were emulated."""
    formats_by_kept: dict[str, list[str]] = defaultdict(list)
    emulated = []
    for trial in result.trials:
        if not trial.outcome.figures:
            continue
        problem, recipe = result.problem_of(trial), trial.recipe
        if kept := describe_kept_in_bf16(problem, recipe):
            with_tp = f" with tp{recipe.tp}" if recipe.tp > 1 else ""
            formats_by_kept[kept].append(recipe.format_name + with_tp)
        if problem.emulates(recipe):
            emulated.append(recipe.format_name)
    for kept, formats in formats_by_kept.items():
        yield "In BF16", f"under {', '.join(dict.fromkeys(formats))}: {kept}"
    if emulated:
        yield emulated_line(emulated)


def emulated_line(format_names: Iterable[str]) -> Line:
    """Return the caveat about these emulated formats. Each is named once."""
    return "Emulated", f"{', '.join(dict.fromkeys(format_names))}: {EMULATED}"


def set_apart_lines(recipes: Iterable[tuple[Problem, Recipe]]) -> Iterator[Line]:
    """Yield the techniques of these recipes whose speeds compare with no others, and why."""
    used = [(problem, recipe.technique) for problem, recipe in recipes if recipe.technique]
    emulated = [name for problem, name in used if emulates_technique(problem, name)]
    if emulated:
        yield "Emulated", f"{', '.join(dict.fromkeys(emulated))}: {EMULATED_TECHNIQUE}"
    for name in dict.fromkeys(name for problem, name in used if needs_more_steps(problem, name)):
        yield "Steps", f"{name} {NEEDS_MORE_STEPS}"


def describe_kept_in_bf16(problem: Problem, recipe: Recipe) -> str:
    """Return the matrices that a low-precision recipe leaves in BF16, with the reasons."""
    names_by_reason = kept_in_bf16(problem, recipe)
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in names_by_reason.items())
