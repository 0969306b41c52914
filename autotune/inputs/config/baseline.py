"""`baseline=`: the user's own recipe, from a file or from fields."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.frameworks.legality import completed
from autotune.inputs.config.axes import AUTO, build_extra_axes, recipe_value
from autotune.inputs.config.foreign import (
    DEEPSPEED_KEYS,
    Imported,
    from_deepspeed,
    from_megatron,
    megatron_arguments,
)
from autotune.inputs.config.typed import convert
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.schema.errors import BadInput, require_positive, suggest
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, Axes, Choice, Recipe

BEST_CONFIG = "best.yaml"  # in a sweep's folder


def read_baseline(text: str) -> Imported:
    """The fields in a file, a sweep's winner, or a list such as micro_batch=2,zero=3."""
    path = user_path(text)
    if not exists(path) and {"=", ":"} & set(text):
        pairs = (pair.replace(":", "=", 1).partition("=") for pair in text.strip("{}").split(","))
        return {
            name.strip(): None if value.strip() == "null" else value.strip()
            for name, _, value in pairs
        }, {}
    if not exists(path):
        raise BadInput(
            f"baseline={text} is not a file. Name one, or give fields, such as baseline.micro_batch=2."
        )
    fields, job = _read_file(path / BEST_CONFIG if path.is_dir() else path)
    if fields:
        return fields, job
    raise BadInput(f"baseline={text} has no recipe fields, such as micro_batch: 2.")


def _read_file(path: Path) -> Imported:
    if arguments := megatron_arguments(path):
        return from_megatron(path, arguments)
    document = read_mapping(path)
    if not DEEPSPEED_KEYS.isdisjoint(document):
        return from_deepspeed(document)
    match document:
        case (
            {"recipe": dict(fields)}
            | {"best": {"recipe": dict(fields)}}
            | {"baseline": dict(fields)}
        ):
            return fields, {}
    return document, {}


def with_its_batch(
    baseline: dict[str, Any], job: dict[str, Any], recipe: dict[str, Any], devices: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The two sections, where a file gave the accumulation steps and left the global batch to follow from them."""
    fields = dict(baseline)
    steps = fields.pop("accumulation_steps", None)
    if steps is None or job["global_batch"] != AUTO or fields.get("micro_batch") in (AUTO, None):
        return fields, job
    steps = convert("baseline.accumulation_steps", steps, int)
    sizes = {
        name: convert(f"baseline.{name}", fields.get(name) or _pinned(recipe.get(name)) or 1, int)
        for name in ("micro_batch", "tp", "cp", "pp")
    }
    require_positive("baseline", accumulation_steps=steps, **sizes)
    sequences = steps * sizes.pop("micro_batch")
    return fields, job | {"global_batch": sequences * max(1, devices // math.prod(sizes.values()))}


def _pinned(axis: Any) -> Any:
    values = axis if isinstance(axis, list) else [axis]
    return values[0] if len(values) == 1 and values[0] != AUTO else None


def build_baseline(
    section: dict[str, Any], problem: Problem, axes: Axes, extra_axes: dict[str, tuple[Choice, ...]]
) -> Recipe | None:
    if not section:
        return None
    try:
        own = build_extra_axes(section.get("extra", {}))
        for name, values in own.items():
            if name not in extra_axes or len(values) > 1:
                raise BadInput(
                    f"extra.{name} must be one value, of a switch that the sweep has too."
                )
        extra = tuple((name, values[0]) for name, values in (extra_axes | own).items())
        fields = {field: value for field, value in section.items() if field != "extra"}
        if left_open := next((field for field, value in fields.items() if value == AUTO), None):
            raise BadInput(
                f"{left_open} is auto or missing. Add the value that you train with: recipe.{left_open}=."
            )
        return replace(stated_recipe(fields, problem, axes), extra=extra)
    except BadInput as error:
        raise baseline_error(error) from error


def stated_recipe(section: dict[str, Any], problem: Problem, axes: Axes) -> Recipe:
    """A field that is not stated takes the sweep's value if that is pinned, and else the framework's usual one."""
    stated = {field: values[0] for field, values in axes.items() if values and len(values) == 1}
    stated.setdefault("precision", problem.cluster.default_precision)
    for field, value in section.items():
        if field not in RECIPE_FIELDS:
            raise BadInput(f"{field} is not a recipe field. {suggest(str(field), RECIPE_FIELDS)}")
        [value] = value if isinstance(value, list) and len(value) == 1 else [value]
        if value is not None:
            stated[field] = recipe_value(field, value)
    return completed(problem, stated, checked=True)


def baseline_error(error: BadInput) -> BadInput:
    return BadInput(f"In the baseline: {error}".replace("recipe.", "baseline."))
