"""Which folder a sweep uses: the one that `out=` names, or else the one whose stored trials it can reuse."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from autotune.inputs.files import user_path
from autotune.schema.errors import BadInput
from autotune.schema.request import Request
from autotune.schema.result import MANIFEST
from autotune.storage.conditions import conditions_of
from autotune.storage.identity import differences, fingerprint, identity_of
from autotune.storage.manifest import Manifest, changes_since, read_manifest
from autotune.storage.widening import opened_by_a_release

SWEEPS = Path("sweeps")
MOST_LISTED = 5


@dataclass(frozen=True)
class Location:
    path: Path
    note: str = ""  # why an earlier sweep with the same settings is not resumed


def locate(request: Request) -> Location:
    if request.out:
        return Location(user_path(request.out))
    name = re.sub(r"[^\w.-]+", "-", request.problem.model.name.lower()).strip(".-")[:64] or "model"
    first = SWEEPS / f"{name}-{fingerprint(identity_of(request))}"
    alike = list(_sweeps_with_the_same_settings(name, request))
    note = ""
    if alike:
        conditions = conditions_of(request)
        changes = {path: changes_since(path, manifest, conditions) for path, manifest in alike}
        nearest = min(
            changes, key=lambda path: (len(changes[path]), not path.name.startswith(first.name))
        )
        if not changes[nearest]:
            return Location(nearest)
        note = f"The trials in {nearest} are not reused, since {listed(changes[nearest])}."
    # The first name may hold a sweep that has since been widened. One that cannot be read is an error when it opens.
    if not alike and _manifest_in(first) is None:
        return Location(first)
    names = (
        first if number == 1 else first.with_name(f"{first.name}-{number}") for number in count(1)
    )
    return Location(next(path for path in names if not (path / MANIFEST).exists()), note)


def differing_settings(stored: Manifest, request: Request, opened: Collection[str]) -> list[str]:
    """Describe the settings in which the request is another sweep, apart from the axes that it opens."""
    passed_over = {f"recipe.{field}" for field in opened}
    asked = {key: value for key, value in identity_of(request).items() if key not in passed_over}
    return differences(stored.identity, asked)


def listed(changes: list[str]) -> str:
    text = "; ".join(changes[:MOST_LISTED])
    return text if len(changes) <= MOST_LISTED else f"{text}; and {len(changes) - MOST_LISTED} more"


def _sweeps_with_the_same_settings(name: str, request: Request) -> Iterator[tuple[Path, Manifest]]:
    """Yield them with the latest first. A folder that the user has named is not among them."""
    default_name = re.compile(rf"{re.escape(name)}-[0-9a-f]{{8}}(-\d+)?")
    manifests = [
        path for path in SWEEPS.glob(f"*/{MANIFEST}") if default_name.fullmatch(path.parent.name)
    ]
    for path in sorted(manifests, key=lambda manifest: manifest.stat().st_mtime, reverse=True):
        stored = _manifest_in(path.parent)
        if stored and not differing_settings(stored, request, opened_by_a_release(stored, request)):
            yield path.parent, stored


def _manifest_in(folder: Path) -> Manifest | None:
    try:
        return read_manifest(folder, way_out="")
    except BadInput:
        return None
