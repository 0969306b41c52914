"""Write files so that a crash leaves the old content or the new, and never a part."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from autotune.schema.errors import AutotuneError


def write_text(path: Path, text: str) -> None:
    """Replace the file's content. Raise AutotuneError if it cannot be written."""
    draft = path.parent / f".{path.name}.partial"
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        raise AutotuneError(f"{path} cannot be written: {error.strerror}.") from error


def write_json(path: Path, document: dict[str, Any]) -> None:
    """Write the document as strict JSON, which has no NaN."""
    write_text(path, json.dumps(document, indent=2, allow_nan=False) + "\n")


def write_yaml(path: Path, document: dict[str, Any]) -> None:
    """Write the document as YAML that loads as a config."""
    write_text(path, OmegaConf.to_yaml(document))
