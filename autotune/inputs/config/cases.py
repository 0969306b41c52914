"""The `cases` section: the very recipes to try, in place of axes. Each is a name and the overrides that make it."""

from dataclasses import replace
from typing import Any

from autotune.frameworks.legality import broken_limit
from autotune.inputs.config.axes import recipe_value
from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.compose import KEYS_OF_LISTS, escaped, with_values
from autotune.inputs.config.jobs import build_job
from autotune.inputs.config.models import build_model
from autotune.inputs.config.overrides import parse_overrides
from autotune.inputs.config.presets import Presets
from autotune.inputs.files import read_mapping
from autotune.schema.errors import BadInput, suggest
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes
from autotune.schema.request import Case

SHARED_KEYS = ("job.seq_len", "job.global_batch", "job.data")


def build_cases(
    config: dict[str, Any], problem: Problem, axes: Axes, presets: Presets
) -> tuple[list[Case], list[str]]:
    """A case that is not legal on this cluster is left out, with a note. One that cannot be read is an error."""
    cases, notes = [], []
    for name, text in config["cases"].items():
        try:
            its_problem, fields = _read(
                str(name), "" if text is None else text, config, problem, presets
            )
        except BadInput as error:
            raise BadInput(f"In cases.{name}: {error}") from error
        try:
            recipe = stated_recipe(fields, its_problem, axes)
            if refusal := broken_limit(its_problem, recipe):
                raise BadInput(refusal)
        except BadInput as error:
            notes.append(f"Left out: the case {name}. {error}")
        else:
            job = None if its_problem.job == problem.job else its_problem.job
            cases.append(
                Case(
                    name=str(name),
                    overrides=text or "",
                    model=its_problem.model,
                    recipe=recipe,
                    job=job,
                )
            )
    if notes and not cases:
        raise BadInput(f"No case is legal. {notes[0]}")
    return cases, notes


def _read(
    name: str, text: Any, config: dict[str, Any], problem: Problem, presets: Presets
) -> tuple[Problem, dict[str, Any]]:
    """The case's problem and its recipe fields."""
    if not isinstance(text, str):
        raise BadInput(f"{text} is not a line of overrides, such as recipe.tp=2 recipe.zero=3.")
    overrides = parse_overrides(text.split(), ["model"])
    for key, value in overrides.values.items():
        listed = isinstance(value, list) and key not in KEYS_OF_LISTS
        if listed or not key.startswith(("model.", "job.", "recipe.")) or key in SHARED_KEYS:
            raise BadInput(
                f"{key} cannot be set so. A case takes model=, and one value for model.*, recipe.* and job.* keys, "
                f"except {', '.join(SHARED_KEYS)}."
            )
    model_section = config["model"]
    if preset := overrides.groups.get("model"):
        if preset not in presets["model"]:
            raise BadInput(f"model={preset} is not a preset. {suggest(preset, presets['model'])}")
        model_section = read_mapping(presets["model"][preset].path)
    job_section = {key: escaped(value) for key, value in config["job"].items()}
    sections = with_values(
        {"model": dict(model_section), "job": job_section, "recipe": {}}, overrides.values, presets
    )
    fields = {
        field: recipe_value(field, value)
        for field, value in sections["recipe"].items()
        if value is not None
    }
    if any(key.startswith("job.") for key in overrides.values):
        problem = replace(
            problem, job=build_job(sections["job"], problem.model, problem.cluster)[0]
        )
    if preset or any(key.startswith(("model.", "job.")) for key in overrides.values):
        problem = replace(problem, model=build_model(sections["model"] | {"name": name}))
    return problem, fields
