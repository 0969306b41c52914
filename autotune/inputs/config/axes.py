"""Read the `recipe` section as the axes of a search: the values to try for each field."""

import math
import re
from typing import Any

from autotune.inputs.config.typed import convert_fields
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.offload import normal_offload
from autotune.schema.plugin import PLUGIN_NAME
from autotune.schema.recipe import RECIPE_FIELDS, Axes, Choice, Recipe, in_order
from autotune.schema.recompute_modules import joined_modules
from autotune.schema.stages import STAGE_FIELDS, normal_stages

AUTO = "auto"
MAX_EXTRA_COMBINATIONS = 10_000

ExtraAxes = dict[str, tuple[Choice, ...]]
"""The values to try for each switch of the user's own script."""


def build_axes(
    section: dict[str, Any], cluster: Cluster, *, emulate: bool, could_emulate: bool = True
) -> tuple[Axes, list[str]]:
    """Return the axes, and notes for the user.

    Precisions that the device lacks are left out, unless trials `emulate` them. With
    `could_emulate`, the note about them suggests it.
    """
    axes = {field: _axis(field, section.get(field), cluster) for field in RECIPE_FIELDS}
    # These are solved for by default, so a null that is stated differs from none.
    axes |= {field: (None,) for field in STAGE_FIELDS if field in section and axes[field] == ()}
    precisions = axes["precision"] or ()
    native = tuple(name for name in precisions if name in ("fp32", *cluster.formats))
    lacking = [str(name) for name in precisions if name not in native]
    # If none is native the user asked for just these, and the rules allow or refuse them.
    if emulate or not lacking or not native:
        return axes, []
    device = cluster.lacking(*lacking)
    note = f"Left out: {', '.join(lacking)}, which this {device} does not run natively."
    if could_emulate:
        note += " With trainer.emulate=true, trials have a format's numerics without its speed."
    return axes | {"precision": native}, [note]


def build_extra_axes(section: Any) -> ExtraAxes:
    """Return the axes in `recipe.extra`. Values keep their order: the first is the baseline's."""
    if not isinstance(section, dict):
        raise BadInput(
            "recipe.extra must hold names and their values, such as recipe.extra.workers=2,8."
        )
    axes = {name: _extra_axis(name, as_list(given)) for name, given in section.items()}
    if math.prod(map(len, axes.values())) > MAX_EXTRA_COMBINATIONS:
        raise BadInput(
            f"recipe.extra has over {MAX_EXTRA_COMBINATIONS:,} combinations of values. "
            "Search fewer at a time."
        )
    return dict(sorted(axes.items()))


def recipe_value(field: str, given: Any) -> Choice:
    """Return one value of a recipe field in its standard form, or raise BadInput."""
    if field in STAGE_FIELDS and given is not None:
        return normal_stages(field, str(given))
    if field == "technique" and given is not None:
        _check_technique_name(given)
    value: Choice = convert_fields(Recipe, "recipe", {field: given})[field]
    if field == "offload":
        return normal_offload(str(value))
    if field == "recompute_modules" and value is not None:
        return joined_modules(str(value).split("+"))
    only_this_field: dict[str, Any] = {field: value}
    Recipe(**only_this_field)  # raises for a size that is out of range
    return value


def _check_technique_name(given: Any) -> None:
    if not (isinstance(given, str) and PLUGIN_NAME.fullmatch(given)):
        raise BadInput(
            f"recipe.technique={given} must be null, or a name of up to 64 letters, digits, _ and "
            "- that starts with a letter. "
            "For the file DIR/NAME.py, use --config-dir DIR recipe.technique=NAME."
        )


def as_list(given: Any) -> list[Any]:
    """Return the values of a key that takes either one value or a list."""
    return given if isinstance(given, list) else [given]


def _axis(field: str, given: Any, cluster: Cluster) -> tuple[Choice, ...] | None:
    """Return a field's values: None for all worth searching, and () for the default alone."""
    values = as_list(given)
    if not values:
        raise BadInput(
            f"recipe.{field} has no values. A range leaves out its end: range(1,5) is 1,2,3,4."
        )
    if field == "precision":
        values = [cluster.default_precision if value in (AUTO, None) else value for value in values]
    elif field == "technique" and given is not None:  # A plug-in is run only if it is named.
        values = [None if value == AUTO else value for value in values]
    elif AUTO in values:
        return None
    elif given is None:
        return ()
    return in_order({recipe_value(field, value) for value in values})


def _extra_axis(name: Any, values: list[Any]) -> tuple[Choice, ...]:
    if not re.fullmatch(r"[A-Za-z_]\w*", str(name), re.ASCII):
        raise BadInput(f"recipe.extra.{name} needs a name of letters, digits and underscores.")
    if not values:
        raise BadInput(f"recipe.extra.{name} has no values.")
    for value in values:
        is_nan_or_infinite = isinstance(value, float) and not math.isfinite(value)
        if isinstance(value, list | dict) or is_nan_or_infinite:
            raise BadInput(
                f"recipe.extra.{name}={value} must be a word, a number, true or false. "
                "Put it in quotes."
            )
    return tuple(dict.fromkeys(values))
