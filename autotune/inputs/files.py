"""Read a user's JSON or YAML file as plain data. Nothing in a file is ever imported or called."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from autotune.schema.errors import BadInput
from autotune.schema.text import decode
from autotune.schema.units import MIB

MAX_CONFIG_BYTES = 4 * MIB
MAX_DEPTH = 32
MAX_YAML_VALUES = 100_000
FAST_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def user_path(text: str) -> Path:
    """Path's own expanduser raises for an unknown user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def exists(path: Path) -> bool:
    """Path's own raises for a word that is longer than any file's name."""
    return os.path.exists(path)  # noqa: PTH110


def read_mapping(path: Path) -> dict[str, Any]:
    try:
        text = _read_text(path)
        is_json = path.suffix.lower() == ".json"
        if not is_json:
            _check_yaml(path, text)
        # OmegaConf's YAML reads 3e-4 as a number and refuses a repeated key; PyYAML's own does neither.
        document = json.loads(text) if is_json else OmegaConf.to_container(OmegaConf.create(text))
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror or error}.") from error
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(
            f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from error
    except RecursionError as error:
        raise _too_deep(path) from error
    except yaml.MarkedYAMLError as error:
        _check_spaces(path, text)
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise BadInput(f"{path}{line} is not a valid config: {error.problem}.") from error
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError) as error:
        raise BadInput(f"{path} is not a valid config: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or not document:
        raise BadInput(f"{path} must hold keys and their values.")
    _check_extent(path, document, MAX_CONFIG_BYTES)
    return {str(key): value for key, value in document.items()}


def _check_spaces(path: Path, text: str) -> None:
    """Text from a web page has no-break spaces, which look like any other. YAML's parser blames a later line."""
    for number, line in enumerate(text.splitlines(), start=1):
        if re.match(r"[^#:]*:?\N{NO-BREAK SPACE}", line):
            raise BadInput(
                f"{path}, line {number}, has a no-break space (U+00A0). Type an ordinary space there."
            )


def check_limits(path: Path) -> None:
    """For a file that Hydra will read, and will find any other fault in."""
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        _check_yaml(path, _read_text(path))


def line_of(path: Path, keys: list[str]) -> int | None:
    """Where a YAML file that has been read states that key."""
    node, line = yaml.compose(_read_text(path), yaml.SafeLoader), None
    for key in keys:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        line, node = next(
            ((name.start_mark.line + 1, its) for name, its in pairs if name.value == key),
            (None, None),
        )
    return line


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise BadInput(f"{path} is over {MAX_CONFIG_BYTES // MIB} MiB, so it is not a config file.")
    return decode(content)


def _check_yaml(path: Path, text: str) -> None:
    """OmegaConf is slow, and copies what an alias names, so that a few lines can hold billions of values."""
    depth = 0
    with suppress(yaml.YAMLError):  # OmegaConf's parser says more about it
        for count, event in enumerate(yaml.parse(text, FAST_LOADER)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(
                event, yaml.CollectionEndEvent
            )
            if depth > MAX_DEPTH + 1:
                raise _too_deep(path)
            if count > MAX_YAML_VALUES:
                raise BadInput(
                    f"{path} has over {MAX_YAML_VALUES:,} values, so it is not a config file."
                )
    if "&" in text and "*" in text:
        _check_extent(path, yaml.compose(text, yaml.SafeLoader), MAX_YAML_VALUES)


def _check_extent(path: Path, root: Any, most_values: int) -> None:
    level, values = [root], 0
    for _ in range(MAX_DEPTH + 1):
        level = list(
            islice((child for parent in level for child in _children(parent)), most_values + 1)
        )
        if (values := values + len(level)) > most_values:
            raise BadInput(f"{path} has over {most_values:,} values, with its aliases written out.")
    if level:
        raise _too_deep(path)


def _children(parent: Any) -> Iterator[Any]:
    match parent:
        case dict():
            yield from parent.values()
        case list(items) | yaml.SequenceNode(value=items):
            yield from items
        case yaml.MappingNode(value=pairs):
            yield from (value for _, value in pairs)


def _too_deep(path: Path) -> BadInput:
    return BadInput(f"{path} is nested more than {MAX_DEPTH} deep, so it is not a config file.")
