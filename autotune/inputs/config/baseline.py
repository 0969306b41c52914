"""Read the baseline: the recipe that the user trains with today, from a file or from fields."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from autotune.frameworks.legality import completed
from autotune.inputs.commands.documents import read_config
from autotune.inputs.commands.stack import WHERE_LEGAL, Reading
from autotune.inputs.commands.stacks import read_config_file, read_launch_file
from autotune.inputs.config.axes import AUTO, ExtraAxes, as_list, build_extra_axes, recipe_value
from autotune.inputs.config.deepspeed_json import (
    deepspeed_notes,
    from_deepspeed,
    is_deepspeed_config,
)
from autotune.inputs.config.megatron_log import from_megatron, megatron_arguments
from autotune.inputs.config.typed import convert
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.rules.fields.plugins import precision_for
from autotune.schema.errors import BadInput, require_positive, suggest
from autotune.schema.problem import Problem
from autotune.schema.recipe import RECIPE_FIELDS, SIMPLEST, Axes, Extra, Recipe

BEST_CONFIG = "best.yaml"  # the winner's config, in a sweep's folder


def read_baseline(text: str) -> Reading:
    """Return the recipe fields and the job settings that `baseline=text` stands for.

    The text names a file or a sweep's folder, or lists fields, as in micro_batch=2,zero=3.
    """
    path = user_path(text)
    if not exists(path):
        if "=" in text or ":" in text:
            return Reading(baseline=_parse_fields(text))
        raise BadInput(
            f"baseline={text} is not a file. "
            "Name one, or give fields, such as baseline.micro_batch=2."
        )
    reading = _read_file(path / BEST_CONFIG if path.is_dir() else path)
    if not reading.baseline:
        raise BadInput(f"baseline={text} has no recipe fields, such as micro_batch: 2.")
    return reading


def _parse_fields(text: str) -> dict[str, Any]:
    """Return the fields in a text such as micro_batch=2,zero=3 or {micro_batch: 2, zero: 3}."""
    fields = {}
    for pair in text.strip("{}").split(","):
        name, _, value = pair.replace(":", "=", 1).partition("=")
        fields[name.strip()] = None if value.strip() == "null" else value.strip()
    return fields


def _read_file(path: Path) -> Reading:
    if reading := read_launch_file(path):
        return reading
    arguments = megatron_arguments(path)
    if arguments:
        fields, job = from_megatron(path, arguments)
        return Reading(baseline=fields, job=job)
    if reading := read_config_file(path, read_config(path)):
        return reading
    document = read_mapping(path)
    if is_deepspeed_config(document):
        fields, job = from_deepspeed(document)
        backend = {"sharding_backend": "deepspeed"}
        return Reading(
            baseline=fields | backend,
            trainer_fields=frozenset(backend),
            job=job,
            notes=deepspeed_notes(document),
        )
    match document:
        case {"recipe": dict(fields), "baseline": {"kept": dict(kept)}}:
            return Reading(baseline=fields | {"kept": kept})
        case (
            {"recipe": dict(fields)}
            | {"best": {"recipe": dict(fields)}}
            | {"baseline": dict(fields)}
        ):
            return Reading(baseline=fields)
    return Reading(baseline=document)


def derive_global_batch(
    baseline: dict[str, Any], job: dict[str, Any], recipe: dict[str, Any], devices: int
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `baseline` section without `accumulation_steps`, and the `job` section.

    A framework's own config may state the accumulation steps in place of the global batch. If
    `job.global_batch` is auto, it is then worked out from them.
    """
    fields = dict(baseline)
    steps = fields.pop("accumulation_steps", None)
    if steps is None or job["global_batch"] != AUTO or fields.get("micro_batch") in (AUTO, None):
        return fields, job

    steps = convert("baseline.accumulation_steps", steps, int)
    sizes = {}
    for name in ("micro_batch", "tp", "cp", "pp"):
        size = fields.get(name) or _pinned_value(recipe.get(name)) or 1
        sizes[name] = convert(f"baseline.{name}", size, int)
    require_positive("baseline", accumulation_steps=steps, **sizes)

    micro_batch = sizes.pop("micro_batch")
    dp = max(1, devices // math.prod(sizes.values()))
    return fields, job | {"global_batch": steps * micro_batch * dp}


def _pinned_value(axis: Any) -> Any:
    values = as_list(axis)
    return values[0] if len(values) == 1 and values[0] != AUTO else None


def build_baseline(
    section: dict[str, Any], problem: Problem, axes: Axes, extra_axes: ExtraAxes
) -> Recipe | None:
    """Return the recipe in the `baseline` section, or None if the section is empty."""
    if not section:
        return None
    fields = {"technique": None, **section}  # A plug-in is compared with training without it.
    try:
        extra = _baseline_switches(fields.pop("extra", {}), extra_axes)
        for field, value in fields.items():
            if value == AUTO:
                raise BadInput(
                    f"{field} is auto or missing. "
                    f"Add the value that you train with: recipe.{field}=."
                )
        return replace(_with_what_is_legal(fields, problem, axes), extra=extra)
    except BadInput as error:
        raise baseline_error(error) from error


def _with_what_is_legal(section: dict[str, Any], problem: Problem, axes: Axes) -> Recipe:
    """Return the stated recipe, with each field under `where_legal` that the rules allow."""
    fields = dict(section)
    where_legal = convert(f"baseline.{WHERE_LEGAL}", fields.pop(WHERE_LEGAL, {}), dict[str, Any])
    unstated = {name: value for name, value in where_legal.items() if name not in fields}
    fields |= {name: SIMPLEST.values.get(name) for name in unstated}
    recipe = stated_recipe(fields, problem, axes)
    for name, value in unstated.items():
        with suppress(BadInput):
            recipe = stated_recipe(fields | {name: value}, problem, axes)
            fields[name] = value
    return recipe


def _baseline_switches(section: Any, extra_axes: ExtraAxes) -> Extra:
    """Return each switch's value in `baseline.extra`, or else the first on its axis."""
    stated = build_extra_axes(section)
    for name, values in stated.items():
        if name not in extra_axes or len(values) > 1:
            raise BadInput(f"extra.{name} must be one value, of a switch that the sweep has too.")
    return tuple((name, values[0]) for name, values in (extra_axes | stated).items())


def stated_recipe(section: dict[str, Any], problem: Problem, axes: Axes) -> Recipe:
    """Return the whole recipe of which a section states some fields.

    Any other field has the sweep's value if that is pinned, and else the framework's default.
    """
    stated = {field: values[0] for field, values in axes.items() if values and len(values) == 1}
    default_precision = problem.cluster.default_precision
    stated.setdefault("precision", default_precision)
    for field, value in section.items():
        if field not in RECIPE_FIELDS:
            raise BadInput(f"{field} is not a recipe field. {suggest(str(field), RECIPE_FIELDS)}")
        if isinstance(value, list) and len(value) == 1:
            value = value[0]
        if value is not None or field in ("technique", "collective_dtype"):  # Null is "off".
            stated[field] = recipe_value(field, value)
    if section.get("precision") is None and stated["precision"] == default_precision:
        stated["precision"] = precision_for(problem, stated.get("technique"), default_precision)
    return completed(problem, stated, checked=True)


def baseline_error(error: BadInput) -> BadInput:
    """Return an error about a recipe, reworded to name the baseline's keys."""
    return BadInput(f"In the baseline: {error}".replace("recipe.", "baseline."))
