"""Say what a sweep did not search, and what its trials did not test."""

from collections.abc import Iterator

from autotune.display.text.lines import Line
from autotune.frameworks.vocabulary import changes_in_words, uses_tool_keys
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Recipe
from autotune.schema.result import SweepResult
from autotune.schema.trial import figures_of

FINE_TUNING_FIELDS = (
    *("micro_batch", "offload", "zero", "attention_kernel", "recompute", "fused_norm"),
    *("fused_loss", "optimizer", "precision", "compile"),
)
UNTESTED_BY_OWN_COMMAND = {
    "Saving, evaluation": (
        "tested only if your script did them in a trial's steps. Each can raise the peak"
    ),
}
UNTESTED_BY_TRACE = {
    "Training": "a trace computes nothing, so no step, saving, evaluation or data loading has run",
}
UNTESTED_BY_BUILT_IN_TRAINER = {
    "Saving": (
        "no checkpoint was saved or loaded. Saving takes time, and gathering one can raise the peak"
    ),
    "Evaluation": "none was run. It can raise the peak, with its logits or a larger batch",
    "Data loading": (
        "batches came from memory, so a slow loader or tokenizer is not in these figures"
    ),
}


def unsearched_lines(result: SweepResult) -> Iterator[Line]:
    """Yield the recipe fields that had the same value in every trial, grouped by the reason."""
    pinned, defaults, unvaried = [], [], []
    for field in RECIPE_FIELDS:
        tried = {trial.recipe.values[field] for trial in result.trials}
        if len(tried) != 1:
            continue
        recipe = result.trials[0].recipe
        if uses_tool_keys(result.problem) and _goes_without_saying(result.problem, recipe, field):
            continue
        setting = changes_in_words(result.problem, recipe, [field])
        axis = result.request.axes[field]
        if axis == ():
            defaults.append(setting)
        elif axis and len(axis) == 1:
            pinned.append(setting)
        else:
            unvaried.append(setting)
    if pinned:
        yield "Pinned", ", ".join(pinned)
    if defaults:
        yield "Not searched", ", ".join(defaults)
    if unvaried:
        reason = "Other values were illegal, unpromising or not reached"
        yield "Never varied", f"{', '.join(unvaried)}. {reason}"


def _goes_without_saying(problem: Problem, recipe: Recipe, field: str) -> bool:
    """Return whether the field is at its default, and is no usual choice in fine-tuning."""
    is_default = getattr(recipe, field) == getattr(problem.framework.default_recipe, field)
    return is_default and field not in FINE_TUNING_FIELDS


def untested_lines(result: SweepResult) -> Iterator[Line]:
    """Yield the parts of a real training run that the trials left out."""
    trainer = result.request.trainer
    if not trainer.capabilities.times_steps:
        yield from UNTESTED_BY_TRACE.items()
    elif trainer.capabilities.edits_command:
        yield "Saving, evaluation", "trials do neither. Each can raise the peak"
    elif trainer.capabilities.runs_own_command:
        yield from UNTESTED_BY_OWN_COMMAND.items()
    else:
        yield from UNTESTED_BY_BUILT_IN_TRAINER.items()
    if trainer.capabilities.times_steps:
        too_few = "too few to show convergence, fragmentation or throttling"
        yield "A long run", f"a trial has {trainer.steps} steps: {too_few}"
    if result.request.stand_in:
        text = "it did not run: the built-in trainer stood in for it. trainer=command measures it"
        yield result.problem.framework.name, text
    if result.best and not result.best.outcome.is_full:
        figures = figures_of(result.best)
        text = (
            f"it did not run: the winner's time is {figures.time_evidence}, "
            f"and its memory {figures.memory_evidence}"
        )
        yield "The whole job", text
