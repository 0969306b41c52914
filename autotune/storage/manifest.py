"""The manifest, `sweep.json`, says which sweep a folder holds and what its trials depend on."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from autotune.inputs.files import read_mapping
from autotune.inputs.source_files import MISSING, digest_of
from autotune.schema.errors import BadInput
from autotune.schema.sweep_files import CONFIG, MANIFEST
from autotune.storage.conditions import Conditions, changed_conditions, estimate_inputs, settings_in
from autotune.storage.files import write_json
from autotune.storage.identity import Identity
from autotune.storage.records.format import ManifestRecord

FORMAT = 1
RESULT = "result.json"


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """A manifest is the content of `sweep.json`.

    The first release wrote only the id and the identity, so None means "not recorded".
    """

    id: str
    """Ties the folder to its runs in MLflow, wherever it is moved."""
    identity: Identity
    declined_axes: list[str] | None = None
    """The axes that were searched by default, and which the user left out."""
    recipe_fields: list[str] | None = None
    """The recipe fields of the release that began the sweep."""
    conditions: Conditions | None = None
    files: dict[str, str] = field(default_factory=dict)
    """The digest of each of the user's files, by its path."""
    outputs: list[str] = field(default_factory=list)
    """The files that the command names, but writes itself."""


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Replace the folder's manifest."""
    record: ManifestRecord = {
        "format": FORMAT,
        "id": manifest.id,
        "identity": manifest.identity,
        "declined_axes": manifest.declined_axes,
        "recipe_fields": manifest.recipe_fields,
        "conditions": manifest.conditions,
        "files": manifest.files,
        "outputs": manifest.outputs,
    }
    write_json(folder / MANIFEST, dict(record))


def read_manifest(folder: Path, *, suggestion: str) -> Manifest:
    """Return the folder's manifest. Raise BadInput, with the suggestion, if it is damaged."""
    document = read_mapping(folder / MANIFEST)
    found = document.get("format")
    if isinstance(found, int) and found > FORMAT:
        raise BadInput(
            f"{folder} has format {found}, and this release reads up to {FORMAT}. Upgrade autotune."
        )
    try:
        record = TypeAdapter(ManifestRecord).validate_python(document)
    except ValidationError as error:
        raise BadInput(f"{folder / MANIFEST} is not a sweep's manifest. {suggestion}") from error
    return Manifest(
        id=record["id"],
        identity=record["identity"],
        declined_axes=record.get("declined_axes"),
        recipe_fields=record.get("recipe_fields"),
        conditions=record.get("conditions"),
        files=record.get("files", {}),
        outputs=record.get("outputs", []),
    )


def changes_since(folder: Path, manifest: Manifest, current: Conditions) -> list[str]:
    """Describe each condition and file that has changed since the folder's trials ran."""
    stored = stored_conditions(folder, manifest)
    return changed_conditions(stored, current) + changed_files(manifest)


def changed_files(manifest: Manifest) -> list[str]:
    """Describe each of the user's files that has changed since it was recorded."""
    changes = []
    for path, stored in manifest.files.items():
        digest = digest_of(Path(path))
        if digest != stored:
            changes.append(f"{path} is gone" if digest == MISSING else f"{path} has changed")
    return changes


def stored_conditions(folder: Path, manifest: Manifest) -> Conditions:
    """Return the conditions of the folder's trials, in the terms of this release."""
    conditions = manifest.conditions
    if conditions is None:
        conditions = _conditions_in_config(folder, manifest.identity)
    # Before profiles named their mechanisms, the built-in trainer's said `layers` for `flops`.
    is_early_native = (
        "framework" not in manifest.identity and "framework.sharding" not in conditions
    )
    if is_early_native and conditions.get("framework.stage_split") == "layers":
        return conditions | {"framework.stage_split": "flops"}
    return conditions


def _conditions_in_config(folder: Path, identity: Identity) -> Conditions:
    """Return the estimates' inputs from the saved config, for a manifest that recorded none."""
    if not (folder / CONFIG).is_file() or _has_only_measured_times(folder, identity):
        return {}
    return estimate_inputs(settings_in(read_mapping(folder / CONFIG)), "cluster", "framework")


def _has_only_measured_times(folder: Path, identity: Identity) -> bool:
    with suppress(BadInput, KeyError, TypeError):
        trials = read_mapping(folder / RESULT)["trials"]
        return all(trial["time_evidence"] in ("measured", None) for trial in trials)
    # The sweep was killed before it wrote a result, so its settings must tell.
    has_stand_in = "framework" in identity and "trainer.command" not in identity
    return "trainer.kind" not in identity and not has_stand_in
