"""An export's folder. Users edit these files, so only one that is still as it was written is replaced or removed."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.schema.errors import BadInput
from autotune.storage.files import write_json, write_text

MANIFEST = "export.json"


def write_export(folder: Path, files: Mapping[str, str], document: dict[str, Any]) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = _earlier_digests(folder)
        found = {
            path.name: _digest(path.read_bytes())
            for path in folder.iterdir()
            if path.name in {*files, *earlier}
        }
        digests = {name: _digest(text.encode()) for name, text in files.items()}
        if edited := [
            name
            for name in files
            if found.get(name) not in (None, earlier.get(name), digests[name])
        ]:
            raise BadInput(
                f"{folder / edited[0]} is yours, or was edited. Move it away, or choose another out=."
            )
        for name, text in files.items():
            write_text(folder / name, text)
            if text.startswith("#!"):
                (folder / name).chmod((folder / name).stat().st_mode | 0o111)
        for name in found.keys() - files.keys():
            if found[name] == earlier[name]:
                (folder / name).unlink()
        write_json(folder / MANIFEST, document | {"sha256": digests})
    except OSError as error:
        raise BadInput(
            f"{error.filename or folder} cannot be written: {error.strerror}. Choose another out=."
        ) from error


def _earlier_digests(folder: Path) -> dict[str, str]:
    if not (path := folder / MANIFEST).exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes())["sha256"])
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"{path} is not an export's manifest. Move it away, or choose another out=."
        ) from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
