"""What a sweep did not search, and what its trials did not test."""

from collections.abc import Iterator

from autotune.schema.recipe import RECIPE_FIELDS, as_typed
from autotune.schema.result import SweepResult, figures_of


def unsearched_lines(result: SweepResult) -> Iterator[tuple[str, str]]:
    axes, pinned, usual, unvaried = result.request.axes, list[str](), list[str](), list[str]()
    for field in RECIPE_FIELDS:
        tried = {trial.recipe.values[field] for trial in result.trials}
        if len(tried) == 1:
            values = axes[field]
            kind = usual if values == () else pinned if values and len(values) == 1 else unvaried
            kind.append(f"{field}={as_typed(*tried)}")
    for heading, settings, reason in (
        ("Pinned", pinned, ""),
        ("Not searched", usual, ""),
        ("Never varied", unvaried, ". Other values were illegal, unpromising or not reached"),
    ):
        if settings:
            yield heading, ", ".join(settings) + reason


def untested_lines(result: SweepResult) -> Iterator[tuple[str, str]]:
    request, best = result.request, result.best
    if request.trainer.is_command:
        yield (
            "Saving, evaluation",
            "tested only if your script did them in a trial's steps. Each can raise the peak",
        )
    elif request.trainer.kind == "trace":
        yield (
            "Training",
            "a trace computes nothing, so no step, saving, evaluation or data loading has run",
        )
    else:
        yield (
            "Saving",
            "no checkpoint was saved or loaded. Saving takes time, and gathering one can raise the peak",
        )
        yield "Evaluation", "none was run. It can raise the peak, with its logits or a larger batch"
        yield (
            "Data loading",
            "batches came from memory, so a slow loader or tokenizer is not in these figures",
        )
    if request.trainer.kind != "trace":
        steps = request.trainer.steps
        yield (
            "A long run",
            f"a trial has {steps} steps: too few to show convergence, fragmentation or throttling",
        )
    if request.stand_in:
        name = result.problem.framework.name
        yield (
            name,
            "it did not run: the built-in trainer stood in for it. trainer=command measures it",
        )
    if best and best.outcome.trainer != "full":
        figures = figures_of(best)
        yield (
            "The whole job",
            f"it did not run: the winner's time is {figures.time_evidence}, and its memory {figures.memory_evidence}",
        )
