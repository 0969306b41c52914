"""The Hugging Face Trainer starts DeepSpeed itself, with other flags and its own optimizer."""

from autotune.frameworks.deepspeed.config import TRAINER_CONFIG
from autotune.frameworks.launch import SCRIPT, Variant, beside_the_script, flags, torchrun
from autotune.frameworks.transformers.arguments import IMPORTS_TRL, common_arguments
from autotune.schema.offload import offloaded
from autotune.schema.problem import Problem
from autotune.schema.recipe import SIMPLEST, Recipe, as_typed

FIELDS_WITHOUT_A_FLAG = ("tp", "cp", "pp", "ep", "recompute_share")


def trainer_variant(problem: Problem, recipe: Recipe) -> Variant:
    """Return how a script that uses the Trainer is started, or why it cannot be."""
    arguments = common_arguments(
        problem, recipe, mixed_precision=recipe.precision, checkpointing=recipe.recompute == "full"
    )
    return Variant(
        library="trainer",
        source_pattern=f"TrainingArguments|{IMPORTS_TRL}",
        command=[
            *torchrun(problem.cluster),
            [SCRIPT, "--deepspeed", beside_the_script(TRAINER_CONFIG)],
            *flags(arguments),
        ],
        config=TRAINER_CONFIG,
        refusal=_refusal(recipe),
    )


def _refusal(recipe: Recipe) -> str | None:
    needed = {
        field: getattr(SIMPLEST, field)
        for field in FIELDS_WITHOUT_A_FLAG
        if getattr(recipe, field) != getattr(SIMPLEST, field)
    }
    if "activations" in offloaded(recipe.offload):
        needed["offload"] = recipe.offload.removeprefix("activations").lstrip("+") or "none"
    if not needed:
        return None
    settings = " ".join(f"recipe.{field}={as_typed(value)}" for field, value in needed.items())
    return f"The Hugging Face Trainer cannot be told to run this recipe. For it, use {settings}."
