"""The `recipe` section as the axes of a search."""

import math
import re
from typing import Any

from autotune.inputs.config.typed import convert_fields
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.recipe import RECIPE_FIELDS, Axes, Choice, Recipe, in_order, normal_offload

AUTO = "auto"
MOST_MIXES = 10_000  # of the user's switches


def build_axes(
    section: dict[str, Any], cluster: Cluster, *, emulate: bool, could_emulate: bool = True
) -> tuple[Axes, list[str]]:
    """Returns notes for the user too."""
    axes = {field: _axis(field, section.get(field), cluster) for field in RECIPE_FIELDS}
    formats = axes["precision"] or ()
    native = tuple(name for name in formats if name in ("fp32", *cluster.formats))
    if emulate or native in (
        (),
        formats,
    ):  # a format that is pinned is the rules' to allow or refuse
        return axes, []
    others = [str(name) for name in formats if name not in native]
    note = f"Left out: {', '.join(others)}, which this {cluster.device} does not run natively."
    note += (
        " With trainer.emulate=true, trials have a format's numerics without its speed."
        * could_emulate
    )
    return axes | {"precision": native}, [note]


def build_extra_axes(section: Any) -> dict[str, tuple[Choice, ...]]:
    """The values keep their order, since the first is the baseline's."""
    if not isinstance(section, dict):
        raise BadInput(
            "recipe.extra must hold names and their values, such as recipe.extra.workers=2,8."
        )
    axes = {
        name: _extra_axis(name, given if isinstance(given, list) else [given])
        for name, given in section.items()
    }
    if math.prod(map(len, axes.values())) > MOST_MIXES:
        raise BadInput(
            f"recipe.extra has over {MOST_MIXES:,} mixes of values. Search fewer at a time."
        )
    return dict(sorted(axes.items()))


def _extra_axis(name: Any, values: list[Any]) -> tuple[Choice, ...]:
    if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
        raise BadInput(f"recipe.extra.{name} needs a name of letters, digits and underscores.")
    if not values:
        raise BadInput(f"recipe.extra.{name} has no values.")
    for value in values:
        if isinstance(value, list | dict) or (
            isinstance(value, float) and not math.isfinite(value)
        ):
            raise BadInput(
                f"recipe.extra.{name}={value} must be a word, a number, true or false. Put it in quotes."
            )
    return tuple(dict.fromkeys(values))


def recipe_value(field: str, given: Any) -> Choice:
    value: Choice = convert_fields(Recipe, "recipe", {field: given})[field]
    if field == "offload":
        return normal_offload(str(value))
    alone: dict[str, Any] = {field: value}
    Recipe(**alone)  # it refuses sizes that are not positive
    return value


def _axis(field: str, given: Any, cluster: Cluster) -> tuple[Choice, ...] | None:
    values = given if isinstance(given, list) else [given]
    if not values:
        raise BadInput(
            f"recipe.{field} has no values. A range leaves out its end: range(1,5) is 1,2,3,4."
        )
    if field == "precision":
        values = [cluster.default_precision if value in (AUTO, None) else value for value in values]
    elif AUTO in values:
        return None
    elif given is None:
        return ()
    return in_order({recipe_value(field, value) for value in values})
