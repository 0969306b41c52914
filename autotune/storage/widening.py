"""This module finds the axes that a request has and a stored sweep lacks.

A wider space keeps every stored trial valid, so the sweep can go on in it.
"""

from autotune.inputs.config.presets import find_presets
from autotune.inputs.files import read_mapping
from autotune.schema.request import Request
from autotune.storage.later_fields import later_fields, with_stored_defaults
from autotune.storage.manifest import Manifest

# What was searched by default in the release whose manifests have no `declined_axes`.
FIRST_DEFAULT_AXES = (
    "tp",
    "cp",
    "pp",
    "micro_batch",
    "vpp",
    "ep",
    "sequence_parallel",
    "tp_overlap",
    "zero",
    "shard_group",
    "compile",
    "recompute",
    "offload",
)


def default_axes() -> list[str]:
    """Return the recipe fields that this release searches unless it is told otherwise."""
    presets = find_presets()
    return [
        field
        for group in ("parallelism", "memory")
        for field in read_mapping(presets[group]["default"].path)
    ]


def declined_axes(request: Request) -> list[str]:
    """Return the default axes that the user has left out, as `memory=none` does."""
    return [field for field in default_axes() if request.axes[field] == ()]


def opened_axes(stored: Manifest, request: Request) -> list[str]:
    """Return the fields that had their default in the stored sweep, and may still have it."""
    request = with_stored_defaults(request, stored)
    defaults = request.problem.framework.default_recipe.values
    return [
        field
        for field, values in request.axes.items()
        if f"recipe.{field}" not in stored.identity
        and (values is None or defaults[field] in values)
    ]


def opened_by_a_release(stored: Manifest, request: Request) -> list[str]:
    """Return the axes that a later release has opened, as opposed to a different command."""
    declined = FIRST_DEFAULT_AXES if stored.declined_axes is None else stored.declined_axes
    new_defaults = set(default_axes()) - set(declined)
    new_fields = set(later_fields(stored))
    return [field for field in opened_axes(stored, request) if field in new_defaults | new_fields]
