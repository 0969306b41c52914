"""A sweep uses the folder that `out=` names, or else one whose trials it can reuse."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from autotune.inputs.files import user_path
from autotune.schema.errors import BadInput
from autotune.schema.request import Request
from autotune.schema.sweep_files import MANIFEST
from autotune.storage.conditions import conditions_of
from autotune.storage.identity import differences, fingerprint, identity_of
from autotune.storage.later_fields import with_stored_defaults
from autotune.storage.manifest import Manifest, changes_since, read_manifest
from autotune.storage.widening import opened_axes, opened_by_a_release

SWEEPS = Path("sweeps")
MAX_LISTED = 5
MAX_NAME_LENGTH = 64


@dataclass(frozen=True)
class Location:
    """A location is the folder that a sweep is to use."""

    path: Path
    note: str = ""
    """Why an earlier sweep with the same settings is not resumed."""


def locate(request: Request) -> Location:
    """Return the folder for the sweep. It need not exist yet."""
    if request.out:
        return Location(user_path(request.out))
    prefix = _folder_prefix(request.problem.model.name)
    default = SWEEPS / f"{prefix}-{fingerprint(identity_of(request))}"
    alike = _sweeps_with_the_same_settings(prefix, request)
    if not alike:
        # The default folder may hold a sweep that has since been widened, and then it is taken.
        # One whose manifest cannot be read is used, so that opening it reports the error.
        return Location(default if _manifest_in(default) is None else _first_free(default))

    conditions = conditions_of(request)
    changes = {path: changes_since(path, manifest, conditions) for path, manifest in alike.items()}
    nearest = min(
        changes, key=lambda path: (len(changes[path]), not path.name.startswith(default.name))
    )
    if not changes[nearest]:
        return Location(nearest)
    note = f"The trials in {nearest} are not reused, since {join_briefly(changes[nearest])}."
    return Location(_first_free(default), note)


def as_resumed(request: Request) -> Request:
    """Return the request with the defaults of the sweep that it resumes, if there is one."""
    stored = _manifest_in(locate(request).path)
    return with_stored_defaults(request, stored) if stored else request


def resumed_manifest(request: Request) -> Manifest | None:
    """Return the manifest of the stored sweep that the request goes on with, if there is one."""
    stored = _manifest_in(locate(request).path)
    if stored is None or differing_settings(stored, request, opened_axes(stored, request)):
        return None
    return stored


def differing_settings(stored: Manifest, request: Request, opened: Collection[str]) -> list[str]:
    """Describe the settings that make the request another sweep, apart from the opened axes."""
    request = with_stored_defaults(request, stored)
    ignored = {f"recipe.{field}" for field in opened}
    profile = request.problem.model.profiled
    is_unstated = profile is not None and "rope_theta" not in json.dumps(profile.config)
    if is_unstated and "model.rope_theta" not in stored.identity:
        ignored.add("model.rope_theta")  # Format 1 lacks transformers' default for it.
    asked = {key: value for key, value in identity_of(request).items() if key not in ignored}
    return differences(stored.identity, asked)


def join_briefly(phrases: list[str]) -> str:
    """Return the first few phrases, joined by semicolons, with a count of the rest."""
    text = "; ".join(phrases[:MAX_LISTED])
    left_out = len(phrases) - MAX_LISTED
    return f"{text}; and {left_out} more" if left_out > 0 else text


def _folder_prefix(model_name: str) -> str:
    safe_name = re.sub(r"[^\w.-]+", "-", model_name.lower()).strip(".-")
    return safe_name[:MAX_NAME_LENGTH] or "model"


def _first_free(default: Path) -> Path:
    """Return the first of NAME, NAME-2, NAME-3 and so on that holds no sweep."""
    path = default
    number = 1
    while (path / MANIFEST).exists():
        number += 1
        path = default.with_name(f"{default.name}-{number}")
    return path


def _sweeps_with_the_same_settings(prefix: str, request: Request) -> dict[Path, Manifest]:
    """Return such sweeps by their folders, latest first, but none in a folder that a user named."""
    default_name = re.compile(rf"{re.escape(prefix)}-[0-9a-f]{{8}}(-\d+)?")
    manifests = [
        path for path in SWEEPS.glob(f"*/{MANIFEST}") if default_name.fullmatch(path.parent.name)
    ]
    found = {}
    for path in sorted(manifests, key=lambda manifest: manifest.stat().st_mtime, reverse=True):
        stored = _manifest_in(path.parent)
        if stored and not differing_settings(stored, request, opened_by_a_release(stored, request)):
            found[path.parent] = stored
    return found


def _manifest_in(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder, suggestion="")
    except BadInput:
        return None
