"""Find the cluster preset that a user means, or else say which ones they may have meant."""

import re

from autotune.inputs.config.presets import Presets, preset_called
from autotune.inputs.machine.catalogue import PartName, entries_called, entries_of_model
from autotune.schema.errors import nearest

WHERE_TO_LOOK = "`autotune presets cluster` lists the devices and the cloud instances."


def cluster_called(typed: str, presets: Presets) -> str | None:
    """Return the one preset that has this name in any spelling, or None if none or several have."""
    own_spelling = preset_called(typed, presets["cluster"])
    if own_spelling:
        return own_spelling
    entries = entries_called(typed)
    return entries[0] if len(entries) == 1 else None


def cluster_suggestion(typed: str, presets: Presets) -> str:
    """Return the end of the error for a name that is not that of one preset."""
    several = entries_called(typed)
    if several:
        return f"Several devices have that name. Choose from: {', '.join(several)}."
    relatives = entries_of_model(PartName.of(typed).model) or _of_the_family(typed, presets)
    if relatives:
        return f"The catalogue has {', '.join(relatives)}. {WHERE_TO_LOOK}"
    match = nearest(typed, list(presets["cluster"]))
    return f"Did you mean {match}? {WHERE_TO_LOOK}" if match else WHERE_TO_LOOK


def _of_the_family(typed: str, presets: Presets) -> list[str]:
    """Return the other sizes of an AWS instance, such as g5.xlarge for g5 or g5.2xlarge."""
    family = re.sub(r"^ml\.|\.\w+$", "", typed.lower())
    return [name for name in presets["cluster"] if name.startswith(f"{family}.")]
