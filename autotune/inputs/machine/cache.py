"""The folder in which slow findings are kept from one command to the next."""

import os
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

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
