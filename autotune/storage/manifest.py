"""`sweep.json`: which sweep a folder holds, and what its trials rest on."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from autotune.inputs.files import read_mapping
from autotune.inputs.source_files import MISSING, digest_of
from autotune.schema.errors import BadInput
from autotune.schema.result import CONFIG, MANIFEST
from autotune.storage.conditions import Conditions, changed_conditions, estimate_inputs, settings_in
from autotune.storage.files import write_json
from autotune.storage.identity import Identity

FORMAT = 1
RESULT = "result.json"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """The first release wrote only the id and the identity, so None means that the rest was not recorded."""

    id: str  # ties the folder to its runs in MLflow, wherever it is moved
    identity: Identity
    declined_axes: list[str] | None = (
        None  # that were searched by default, and which the user left out
    )
    recipe_fields: list[str] | None = None  # that the release had
    conditions: Conditions | None = None
    files: dict[str, str] = field(default_factory=dict)  # each one's digest, by its path
    outputs: list[str] = field(
        default_factory=list
    )  # files that the command names, but writes itself


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_json(folder / MANIFEST, {"format": FORMAT, **asdict(manifest)})


def read_manifest(folder: Path, *, way_out: str) -> Manifest:
    document = read_mapping(folder / MANIFEST)
    found = document.get("format")
    if isinstance(found, int) and found > FORMAT:
        raise BadInput(
            f"{folder} has format {found}, and this release reads up to {FORMAT}. Upgrade autotune."
        )
    try:
        return TypeAdapter(Manifest).validate_python(document)
    except ValidationError as error:
        raise BadInput(f"{folder / MANIFEST} is not a sweep's manifest. {way_out}") from error


def changes_since(folder: Path, manifest: Manifest, current: Conditions) -> list[str]:
    """Describe all that the folder's trials rest on and that is no longer so."""
    return [
        *changed_conditions(stored_conditions(folder, manifest), current),
        *changed_files(manifest),
    ]


def changed_files(manifest: Manifest) -> list[str]:
    changes = []
    for path, stored in manifest.files.items():
        digest = digest_of(Path(path))
        if digest != stored:
            changes.append(f"{path} is gone" if digest == MISSING else f"{path} has changed")
    return changes


def stored_conditions(folder: Path, manifest: Manifest) -> Conditions:
    """Return the recorded conditions. Where none were recorded, the saved config still has an estimate's inputs."""
    if manifest.conditions is not None:
        return manifest.conditions
    if not (folder / CONFIG).is_file() or _has_only_measured_times(folder):
        return {}
    return estimate_inputs(settings_in(read_mapping(folder / CONFIG)), "cluster", "framework")


def _has_only_measured_times(folder: Path) -> bool:
    with suppress(BadInput, KeyError, TypeError):
        return all(
            trial["time_evidence"] in ("measured", None)
            for trial in read_mapping(folder / RESULT)["trials"]
        )
    # It was killed before it wrote a result, so its settings must tell.
    identity = read_mapping(folder / MANIFEST)["identity"]
    has_stand_in = "framework" in identity and "trainer.command" not in identity
    return "trainer.kind" not in identity and not has_stand_in
