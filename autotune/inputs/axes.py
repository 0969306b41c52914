"""The `recipe` section as the axes of a search."""

from typing import Any

from autotune.inputs.typed import convert_fields
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS, Axes, Choice, Recipe

AUTO = "auto"


def build_axes(section: dict[str, Any], cluster: Cluster, *, emulate: bool) -> tuple[Axes, list[str]]:
    """Returns notes for the user too."""
    axes = {field: _axis(field, section[field], cluster) for field in RECIPE_FIELDS}
    formats = axes["precision"] or ()
    native = tuple(name for name in formats if name in ("fp32", *cluster.formats))
    if emulate or not native:  # a format that is pinned is the rules' to allow or refuse
        return axes, []
    notes = [
        f"{name} is left out: this {cluster.device} does not run it natively. "
        + ("Add trainer.emulate=true to try it." if cluster.platform == "cpu" else "")
        for name in formats
        if name not in native
    ]
    return axes | {"precision": native}, notes


def _axis(field: str, given: Any, cluster: Cluster) -> tuple[Choice, ...] | None:
    values = given if isinstance(given, list) else [given]
    if not values:
        raise BadInput(f"recipe.{field} has no values. A range leaves out its end: range(1,5) is 1,2,3,4.")
    if field == "precision":
        values = [cluster.ordinary_precision if value == AUTO else value for value in values]
    elif AUTO in values:
        return None
    return tuple(sorted({convert_fields(Recipe, "recipe", {field: value})[field] for value in values}))
