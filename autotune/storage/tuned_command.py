"""Read a sweep's tuned command back from its stored result, without the user's own files."""

from typing import Any

from autotune.frameworks.launch import LAUNCH
from autotune.inputs.files import read_mapping
from autotune.schema.errors import BadInput
from autotune.schema.result import SweepResult
from autotune.schema.sweep_files import TUNED
from autotune.schema.tuned import Edit, Suggestion, TunedCommand
from autotune.storage.manifest import RESULT

UNKNOWN_PLACE = "the command or its config"  # for a result that was stored without the places


def stored_tuned_command(result: SweepResult) -> TunedCommand | None:
    """Return the command that the sweep handed back, or None if it has none for this winner."""
    if result.best is None:
        return None
    try:
        stored = read_mapping(result.out / RESULT)
        if not stored.get("command") or stored["best"]["number"] != result.best.number:
            return None
        training_s = stored["training_time_s"]
        return TunedCommand(
            words=tuple(stored["command"]),
            edits=_edits_in(stored),
            launch_script=result.out / TUNED / LAUNCH,
            training_s=(training_s["from"], training_s["to"]),
            suggestions=tuple(Suggestion(**suggestion) for suggestion in stored["suggestions"]),
        )
    except (BadInput, KeyError, TypeError, ValueError):  # the file is missing or damaged
        return None


def _edits_in(stored: dict[str, Any]) -> tuple[Edit, ...]:
    edits = stored["edits"]
    places = stored.get("edit_places", [UNKNOWN_PLACE] * len(edits))
    return tuple(
        Edit(
            key=edit["key"],
            old=edit["from"],
            new=edit["to"],
            place=place,
            is_in_code=edit["key"] in stored["edits_in_code"],
        )
        for edit, place in zip(edits, places, strict=True)
    )
