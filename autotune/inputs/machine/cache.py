"""The folder in which slow findings are kept from one command to the next."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from importlib.resources import files
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

from autotune.inputs.files import user_path


def cache_folder() -> Path | None:
    """Return the cache's folder, or None if the cache is turned off."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or user_path("~/.cache"))
    folder = os.environ.get("AUTOTUNE_CACHE_DIR", cache_home / "autotune")
    return Path(folder) if folder else None


def installed_version(package: str) -> str:
    """Return the release of a package without importing it, or "" if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def answer_path(kind: str, question: str, libraries: Sequence[str], package: str) -> Path | None:
    """Return the file for a package's answer. Its name changes with all that could change that."""
    folder = cache_folder()
    if folder is None:
        return None
    digest = hashlib.sha256(repr((question, *map(installed_version, libraries))).encode())
    for module in sorted(files(package).iterdir(), key=str):
        if module.name.endswith(".py"):
            digest.update(module.read_bytes())
    return folder / kind / f"{digest.hexdigest()[:32]}.json"


def read_answer(path: Path | None) -> dict[str, Any]:
    """Return the answer that is kept in a file. It is empty if that is missing or damaged."""
    if path:
        with suppress(OSError, ValueError, TypeError):
            return dict(json.loads(path.read_bytes()))
    return {}


def write_answer(path: Path | None, answer: dict[str, Any]) -> None:
    """Keep an answer, if the cache is on and can be written."""
    if path:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
                json.dump(answer, file)
            Path(file.name).replace(path)
