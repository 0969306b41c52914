"""Name recipes and settings as the user's framework does.

A fine-tuning tool's users read `per_device_train_batch_size=4`, and all others read `mb4`.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from autotune.frameworks.transformers.job_words import job_setting_words
from autotune.frameworks.transformers.recipe_words import RecipeWords
from autotune.frameworks.transformers.tool_words import ToolWords, tool_of
from autotune.schema.lossy_choices import choice_label, choice_of
from autotune.schema.model import Model
from autotune.schema.problem import Problem
from autotune.schema.recipe import EXTRA_PREFIX, RECIPE_FIELDS, SIMPLEST, Recipe, as_typed
from autotune.schema.request import Request

SEPARATOR = ", "


def uses_tool_keys(problem: Problem) -> bool:
    """Return whether a fine-tuning tool's keys are shown, which are too long for a narrow cell."""
    return tool_of(problem.framework) is not None


def recipe_in_words(problem: Problem, recipe: Recipe) -> str:
    """Return the recipe's name for a reader, in a fine-tuning tool's keys if one is used."""
    if not uses_tool_keys(problem):
        return problem.label(recipe)
    return SEPARATOR.join(RecipeWords(problem, recipe.values).of_the_recipe())


def trial_in_words(request: Request, model: Model, recipe: Recipe) -> str:
    """Return a trial's name for a reader: its recipe, after its model if models are searched."""
    if not uses_tool_keys(request.problem):
        return request.label(model, recipe)
    words = recipe_in_words(request.problem_of(model), recipe)
    return f"{request.shape_label(model)} {words}".strip()


def recipes_in_words(recipes: Sequence[tuple[Problem, Recipe]]) -> tuple[str, list[str]]:
    """Return what the recipes of a table have in common, and the rest of each one's name.

    Only a fine-tuning tool's long names are split, and each of those keeps its micro-batch.
    """
    if len(recipes) < 2 or not all(uses_tool_keys(problem) for problem, _ in recipes):
        return "", [recipe_in_words(problem, recipe) for problem, recipe in recipes]
    names = [RecipeWords(problem, recipe.values).of_the_recipe() for problem, recipe in recipes]
    common = [word for word in names[0][1:] if all(word in name for name in names)]
    rests = [SEPARATOR.join(word for word in name if word not in common) for name in names]
    return SEPARATOR.join(common), rests


def settings_in_words(
    problem: Problem, settings: Mapping[str, Any], recipe: Recipe | None = None
) -> str:
    """Return settings such as `job.seq_len` and `recipe.recompute`, in the same keys.

    A recipe's field may come without `recipe.`. What is no business of the tool's, such as
    `cluster.devices`, keeps autotune's key. The `recipe` that has the settings, if it is given,
    says which library shards.
    """
    if not uses_tool_keys(problem):
        return " ".join(f"{key}={as_typed(value)}" for key, value in settings.items())
    fields = {field: value for key, value in settings.items() if (field := _recipe_field(key))}
    recipe_words = RecipeWords(
        problem, (recipe or problem.framework.default_recipe).values | fields
    )
    words: list[str] = []
    for key, value in settings.items():
        if field := _recipe_field(key):
            words += recipe_words.of_field(field)
        else:
            own = job_setting_words(problem, ToolWords(problem.framework), key, value)
            words += own or [f"{key}={as_typed(value)}"]
    return SEPARATOR.join(dict.fromkeys(words))


def changes_in_words(problem: Problem, recipe: Recipe, fields: Iterable[str]) -> str:
    """Return some fields of a recipe, as `settings_in_words` does."""
    values = recipe.values
    return settings_in_words(problem, {field: values[field] for field in fields}, recipe)


def choice_in_words(problem: Problem, recipe: Recipe) -> str:
    """Return the name of the part of a recipe that the quality gate judges."""
    if not uses_tool_keys(problem):
        return choice_label(recipe)
    choice = choice_of(recipe)
    return changes_in_words(problem, choice, choice.changes_from(SIMPLEST))


def typed_in_words(problem: Problem, typed: str, recipe: Recipe | None = None) -> str:
    """Return settings that are written as on autotune's command line, such as `precision=fp8`."""
    if not uses_tool_keys(problem):
        return typed
    return settings_in_words(problem, _settings_in(typed), recipe)


def advice_in_words(problem: Problem, overrides: str, recipe: Recipe | None = None) -> str:
    """Return overrides to type, after what they mean in a fine-tuning tool's keys.

    An example is "use_peft=true (job.adapter=lora)".
    """
    if not uses_tool_keys(problem):
        return overrides
    words = ToolWords(problem.framework)
    of_the_tool = {
        key: value
        for key, value in _settings_in(overrides).items()
        if _recipe_field(key) or job_setting_words(problem, words, key, value)
    }
    if not of_the_tool:
        return overrides
    advice = settings_in_words(problem, of_the_tool, recipe)
    # Axolotl refuses a config that has both keys.
    if words.attention_switch and "attn_implementation=" in advice:
        advice += f", without {words.attention_switch.name}"
    return f"{advice} ({overrides})"


def fields_in_words(problem: Problem, fields: Iterable[str]) -> str:
    """Return the names of the fields and switches that are searched, each once."""
    return SEPARATOR.join(dict.fromkeys(field_in_words(problem, field) for field in fields))


def value_in_words(problem: Problem, field: str, value: Any, recipe: Recipe | None = None) -> str:
    """Return a field's value, to stand beside the name that `field_in_words` gives."""
    words = settings_in_words(problem, {field: value}, recipe)
    return words.removeprefix(f"{field_in_words(problem, field)}=")


def field_in_words(problem: Problem, field: str) -> str:
    """Return the name of a recipe's field or switch without a value, such as `micro_batch`."""
    name = _recipe_field(field)
    if name is None or not uses_tool_keys(problem):
        return field
    return RecipeWords(problem, problem.framework.default_recipe.values).name_of(name)


def _recipe_field(key: str) -> str | None:
    field = key.removeprefix("recipe.")
    return field if field in RECIPE_FIELDS or field.startswith(EXTRA_PREFIX) else None


def _settings_in(typed: str) -> dict[str, Any]:
    """Return the values of KEY=VALUE words. Of a list of values to search, the new one is last."""
    settings = {}
    for word in typed.split():
        key, _, values = word.partition("=")
        text = values.rpartition(",")[2]
        try:
            settings[key] = json.loads(text)
        except ValueError:  # It is a word, and not a number, a boolean or null.
            settings[key] = text
    return settings
