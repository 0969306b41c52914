"""Read a user's JSON or YAML file as plain data. Nothing in a file is ever imported or called."""

import json
import os
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autotune.schema.errors import BadInput
from autotune.schema.text import decode
from autotune.schema.units import MIB

MAX_CONFIG_BYTES = 4 * MIB


def user_path(text: str) -> Path:
    """Path's own expanduser raises for an unknown user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def exists(path: Path) -> bool:
    """Path's own raises for a word that is longer than any file's name."""
    return os.path.exists(path)  # noqa: PTH110


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise BadInput(f"{path} is over {MAX_CONFIG_BYTES // MIB} MiB, so it is not a config file.")
        text = decode(path.read_bytes())
        # OmegaConf's YAML reads 3e-4 as a number and refuses a repeated key; PyYAML's own does neither.
        document = (
            json.loads(text) if path.suffix.lower() == ".json" else OmegaConf.to_container(OmegaConf.create(text))
        )
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror or error}.") from error
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        raise BadInput(f"{path} is not a valid config: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or not document:
        raise BadInput(f"{path} must hold keys and their values.")
    return {str(key): value for key, value in document.items()}
