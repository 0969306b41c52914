"""Read `baseline.kept`: the settings of the user's framework that no recipe field holds."""

from dataclasses import replace
from typing import Any

from autotune.inputs.config.axes import recipe_value
from autotune.inputs.config.typed import convert
from autotune.schema.errors import BadInput
from autotune.schema.kept import KeptSettings
from autotune.schema.model import Model
from autotune.schema.recipe import RECIPE_FIELDS


def split_kept(
    section: dict[str, Any], model: Model
) -> tuple[dict[str, Any], KeptSettings | None, list[str]]:
    """Return the rest of the `baseline` section, the kept settings, and a note that names them."""
    fields = dict(section)
    stated = fields.pop("kept", None)
    if stated is None:
        return fields, None, []
    kept: KeptSettings = convert("baseline.kept", stated, KeptSettings | None)
    if unknown := kept.made_for.keys() - set(RECIPE_FIELDS):
        raise BadInput(f"baseline.kept.made_for has {min(unknown)}, which is not a recipe field.")
    try:
        made_for = {field: recipe_value(field, value) for field, value in kept.made_for.items()}
    except BadInput as error:
        raise BadInput(str(error).replace("recipe.", "baseline.")) from error
    unestimated = dict(kept.arguments)
    if unestimated.get("mtp_num_layers") == model.mtp_layers:
        del unestimated["mtp_num_layers"]
    note = (
        "No estimate includes these settings of the baseline: "
        f"{replace(kept, arguments=unestimated)}. "
        f"In {kept.target}'s trials and exports, each stays with every recipe that it suits."
    )
    return fields, replace(kept, made_for=made_for), [note] if unestimated else []
