"""Read the `cases` section, which lists the exact recipes to try in place of axes.

Each case is a name and a line of overrides, such as `tensor: recipe.tp=2`.
"""

from dataclasses import replace
from typing import Any

from autotune.frameworks.legality import broken_limit
from autotune.inputs.config.axes import recipe_value
from autotune.inputs.config.baseline import stated_recipe
from autotune.inputs.config.jobs import build_job
from autotune.inputs.config.keys import KEYS_OF_LISTS, TRUST_KEY, Config
from autotune.inputs.config.models import build_model
from autotune.inputs.config.overrides import Overrides, parse_overrides
from autotune.inputs.config.presets import Presets
from autotune.inputs.config.profiles import runs_transformers_code
from autotune.inputs.config.values import escaped, with_values
from autotune.inputs.files import read_mapping
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.errors import BadInput, suggest
from autotune.schema.problem import Problem
from autotune.schema.recipe import Axes, Recipe
from autotune.schema.request import Case

# All the cases of a sweep have the same value of these.
SHARED_KEYS = ("job.seq_len", "job.global_batch", "job.data", "job.dataset")


def build_cases(
    config: Config, problem: Problem, axes: Axes, presets: Presets
) -> tuple[list[Case], list[str]]:
    """Return the cases that are legal on this cluster, and notes on the others.

    Raises BadInput if a case cannot be read, or if none is legal.
    """
    cases = []
    notes = []
    for_gpus = []
    for name, text in config["cases"].items():
        try:
            case_problem, fields = _read_case(str(name), text, config, problem, presets)
        except BadInput as error:
            raise BadInput(f"In cases.{name}: {error}") from error
        if problem.cluster.platform == "cpu" and fields.get("attention_kernel") in NAMED_KERNELS:
            for_gpus.append(str(name))
            continue
        try:
            recipe = _legal_recipe(fields, case_problem, axes)
        except BadInput as error:
            notes.append(f"Left out: the case {name}. {error}")
            continue
        case = Case(
            name=str(name),
            overrides=text or "",
            model=case_problem.model,
            recipe=recipe,
            job=None if case_problem.job == problem.job else case_problem.job,
        )
        cases.append(case)
    if for_gpus:
        notes.append(f"Left out, for an attention kernel that needs a GPU: {', '.join(for_gpus)}.")
    if notes and not cases:
        raise BadInput(f"No case is legal. {notes[0]}")
    return cases, notes


def _legal_recipe(fields: dict[str, Any], problem: Problem, axes: Axes) -> Recipe:
    recipe = stated_recipe(fields, problem, axes)
    refusal = broken_limit(problem, recipe)
    if refusal:
        raise BadInput(refusal)
    return recipe


def _read_case(
    name: str, text: Any, config: Config, problem: Problem, presets: Presets
) -> tuple[Problem, dict[str, Any]]:
    """Return the case's problem and the recipe fields that it states."""
    overrides = parse_case(text)
    preset = overrides.groups.get("model")
    sections = {
        "model": _model_preset(preset, presets) if preset else dict(config["model"]),
        "job": escaped(config["job"]),
        "recipe": {},
    }
    sections, _ = with_values(sections, overrides.values, presets)
    fields = {
        field: recipe_value(field, value)
        for field, value in sections["recipe"].items()
        if value is not None or field == "technique"
    }
    if overrides.sets_any("job."):
        job = build_job(sections["job"], problem.model, problem.cluster).job
        problem = replace(problem, job=job)
    # A case's own job is looked up by its model, so that model too gets the case's name.
    if preset or overrides.sets_any("model.", "job."):
        # Only the command line can allow remote code, and never a case's preset.
        labels = {"name": name, "trust_remote_code": problem.model.trust_remote_code}
        model = build_model(
            sections["model"] | labels, needs_profile=runs_transformers_code(config)
        )
        problem = replace(problem, model=model)
    return problem, fields


def parse_case(text: Any) -> Overrides:
    """Return the overrides in a case's line, or raise BadInput."""
    if text is None:
        return Overrides()
    if not isinstance(text, str):
        raise BadInput(f"{text} is not a line of overrides, such as recipe.tp=2 recipe.zero=3.")
    overrides = parse_overrides(text.split(), ["model"])
    for key, value in overrides.values.items():
        if key == TRUST_KEY:
            raise BadInput(f"{key} counts only on the command line, so a case cannot set it.")
        may_be_set = key.startswith(("model.", "job.", "recipe.")) and key not in SHARED_KEYS
        has_several_values = isinstance(value, list) and key not in KEYS_OF_LISTS
        if has_several_values or not may_be_set:
            raise BadInput(
                f"{key} cannot be set so. A case takes model=, and one value for model.*, "
                f"recipe.* and job.* keys, except {', '.join(SHARED_KEYS)}."
            )
    return overrides


def _model_preset(name: str, presets: Presets) -> dict[str, Any]:
    if name not in presets["model"]:
        raise BadInput(f"model={name} is not a preset. {suggest(name, presets['model'])}")
    return read_mapping(presets["model"][name].path)
