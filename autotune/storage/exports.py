"""This module writes an export's folder.

Users edit these files, so one is replaced or removed only if it is still as it was written.
"""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from autotune.schema.errors import BadInput
from autotune.storage.files import write_json, write_text

EXPORT_MANIFEST = "export.json"


def write_export(folder: Path, files: Mapping[str, str], document: dict[str, Any]) -> None:
    """Write the files by their names, and `document` as their manifest.

    Raise BadInput if the folder cannot be written, or if that would overwrite the user's work.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        digests = _replace_files(folder, files)
        write_json(folder / EXPORT_MANIFEST, document | {"sha256": digests})
    except OSError as error:
        raise BadInput(
            f"{error.filename or folder} cannot be written: {error.strerror}. Choose another out=."
        ) from error


def _replace_files(folder: Path, files: Mapping[str, str]) -> dict[str, str]:
    """Put the files in place of the earlier export's, and return their digests."""
    earlier = _earlier_digests(folder)
    new = {name: _digest(text.encode()) for name, text in files.items()}
    on_disk = {
        path.name: _digest(path.read_bytes())
        for path in folder.iterdir()
        if path.name in files or path.name in earlier
    }
    for name in files:
        if name in on_disk and on_disk[name] not in (earlier.get(name), new[name]):
            raise BadInput(
                f"{folder / name} is yours, or was edited. Move it away, or choose another out=."
            )
    for name, text in files.items():
        path = folder / name
        write_text(path, text)
        if text.startswith("#!"):
            path.chmod(path.stat().st_mode | 0o111)
    for name in on_disk.keys() - files.keys():
        if on_disk[name] == earlier[name]:
            (folder / name).unlink()
    return new


def _earlier_digests(folder: Path) -> dict[str, str]:
    path = folder / EXPORT_MANIFEST
    if not path.exists():
        return {}
    try:
        return dict(json.loads(path.read_bytes())["sha256"])
    except (ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"{path} is not an export's manifest. Move it away, or choose another out=."
        ) from error


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
