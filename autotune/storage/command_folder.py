"""Find the folder for a sweep of the command after `--`, before anything is known of its model."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from autotune.frameworks.launch import slug
from autotune.inputs.config.overrides import Overrides
from autotune.inputs.files import exists, read_mapping, user_path
from autotune.schema.errors import BadInput
from autotune.schema.request import Request
from autotune.schema.sweep_files import (
    COMMAND,
    CONFIG,
    FIRST_RUN,
    HOOK,
    HOOK_PACKAGE,
    MANIFEST,
    TUNED,
)
from autotune.storage.conditions import SECTIONS, conditions_of
from autotune.storage.files import write_json
from autotune.storage.folder import ANOTHER_OUT, not_reused_note, set_aside
from autotune.storage.identity import fingerprint
from autotune.storage.location import SWEEPS, differing_settings
from autotune.storage.manifest import changes_since, read_manifest
from autotune.storage.widening import opened_axes

# With other values of these, it is still the same sweep.
BUDGET_KEYS = ("search.", "ray.", "launcher", "plan.", "trainer.timeout_s", "trainer.hang_s")


class StoredCommand(NamedTuple):
    """This is what was typed for a sweep, after `--` and before it."""

    words: list[str]
    settings: list[str]


def command_folder(request: Request, program: str, typed: Overrides) -> Path:
    """Return the folder that `out=` names, or else one that is named for the command."""
    if request.out:
        return user_path(request.out)
    identity = {
        key: value
        for key, value in (typed.groups | typed.values).items()
        if key == "search.objective" or not key.startswith(BUDGET_KEYS)
    }
    identity["trainer.command"] = request.trainer.command
    return SWEEPS / f"{slug(Path(program).stem.lower())}-{fingerprint(identity)}"


def why_stale(folder: Path, request: Request) -> list[str] | None:
    """Return None if the folder's sweep can go on, and else what has changed, if it has a sweep.

    Raise BadInput if it holds the sweep of another command.
    """
    if not exists(folder / MANIFEST):
        _check_nothing_is_overwritten(folder)
        return []
    stored = read_manifest(folder, suggestion=ANOTHER_OUT)
    if stored.identity.get("trainer.command") != request.trainer.command:
        raise BadInput(f"{folder} holds a different sweep, of another command. {ANOTHER_OUT}")
    if not stored.conditions:
        return ["it was stopped before its first trial was stored"]
    # The request's cluster and framework are placeholders.
    conditions = {
        key: value for key, value in conditions_of(request).items() if not key.startswith(SECTIONS)
    }
    return changes_since(folder, stored, conditions) or None


def _check_nothing_is_overwritten(folder: Path) -> None:
    if exists(folder / HOOK / HOOK_PACKAGE) or stored_command(folder):
        return  # The command has been tried there.
    for name in (HOOK, FIRST_RUN):
        if exists(folder / name):
            raise BadInput(
                f"out={folder} is not a sweep's folder, and its {name} would be overwritten. "
                "Choose another."
            )


def start_afresh(folder: Path, reasons: list[str]) -> str:
    """Set the folder's sweep aside, and return a note on that, if it has a sweep."""
    if not exists(folder / MANIFEST):
        return ""
    earlier = set_aside(
        folder, read_manifest(folder, suggestion=ANOTHER_OUT), also=[FIRST_RUN, TUNED]
    )
    for name in (MANIFEST, CONFIG):
        (folder / name).unlink(missing_ok=True)
    return not_reused_note(reasons, earlier)


def remember_command(
    folder: Path, request: Request, words: Sequence[str], settings: Sequence[str]
) -> None:
    """Store what was typed, so that the folder alone can resume the sweep.

    Settings that ask for another sweep than the folder's are about to be refused, and are not kept.
    """
    if exists(folder / MANIFEST):
        stored = read_manifest(folder, suggestion=ANOTHER_OUT)
        if differing_settings(stored, request, opened_axes(stored, request)):
            return
    latest = {word.partition("=")[0]: word for word in settings if not word.startswith("out=")}
    write_json(folder / COMMAND, {"words": list(words), "settings": list(latest.values())})


def stored_command(folder: Path) -> StoredCommand | None:
    """Return what was typed for the sweep in this folder, or None if it is not a command's."""
    if not exists(folder / COMMAND):
        return None
    match read_mapping(folder / COMMAND):
        case {"words": list(words), "settings": list(settings)}:
            return StoredCommand(words, settings)
    raise BadInput(f"{folder / COMMAND} is damaged. Type the sweep's whole command again.")
