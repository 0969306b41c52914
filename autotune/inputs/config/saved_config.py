"""Write a `Request` back to a config that loads as the same request."""

import json
from dataclasses import asdict
from typing import Any

from autotune.inputs.config.axes import AUTO
from autotune.inputs.config.clusters import cluster_section
from autotune.inputs.config.keys import Config
from autotune.inputs.config.models import DERIVED_FIELDS
from autotune.inputs.config.values import escaped
from autotune.schema.recipe import Choice
from autotune.schema.request import Request
from autotune.schema.stages import STAGE_FIELDS


def to_config(request: Request) -> Config:
    """Return every setting with its final value, so that nothing is left to detect or download."""
    problem = request.problem
    config: Config = {
        "model": _model_section(request),
        "job": problem.job.to_json(),
        "cluster": cluster_section(problem.cluster),
        "framework": asdict(problem.framework),
        "recipe": _recipe_section(request),
        "baseline": request.baseline.to_json() if request.baseline else {},
    }
    if request.kept:
        config["baseline"]["kept"] = asdict(request.kept)
    if request.cases:
        config["cases"] = {case.name: case.overrides for case in request.cases}
    for name in ("plan", "search", "trainer", "gate", "ray"):
        config[name] = asdict(getattr(request, name))
    if request.launcher.is_queued:
        config["launcher"] = asdict(request.launcher)
    config["out"] = request.out
    with_lists_for_tuples: Config = json.loads(json.dumps(escaped(config)))
    return with_lists_for_tuples


def _model_section(request: Request) -> dict[str, Any]:
    section = asdict(request.problem.model)
    if request.cases:  # their models are in their own overrides
        return section
    models = [problem.model for problem in request.problems]
    for name in section:
        values = list(dict.fromkeys(getattr(model, name) for model in models))
        if name in request.model_axes:
            section[name] = values
        elif name in DERIVED_FIELDS and len(values) > 1:
            section[name] = None
    return section


def _recipe_section(request: Request) -> dict[str, Any]:
    section = {field: _axis_as_written(axis) for field, axis in request.axes.items()}
    for field in STAGE_FIELDS:
        if request.axes[field] == ():  # A null would be read as "do not solve for it".
            del section[field]
    if request.extra_axes:
        section["extra"] = request.extra_axes
    return section


def _axis_as_written(axis: tuple[Choice, ...] | None) -> Any:
    if axis is None:
        return AUTO
    if not axis:
        return None
    # A bare null means the framework's default, so the value null stays in a list.
    if len(axis) > 1 or None in axis:
        return list(axis)
    return axis[0]
