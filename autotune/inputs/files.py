"""Read a user's JSON or YAML file as plain data. Nothing in a file is ever imported or called."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from copy import deepcopy
from functools import lru_cache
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
    """Return the path with ~ expanded. Unlike `Path.expanduser`, this allows an unknown user."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def absolute_path(text: str) -> str:
    """Return a user's path in a form that means the same from any working folder."""
    return str(user_path(text).absolute())


def exists(path: Path) -> bool:
    """Return whether the path exists. Unlike `Path.exists`, this allows a name of any length."""
    return os.path.exists(path)  # noqa: PTH110


def read_mapping(path: Path, *, is_foreign: bool = False) -> dict[str, Any]:
    """Return the keys and values in a JSON or YAML file, or raise BadInput.

    Another tool's file `is_foreign`, and is read as PyYAML reads it: a key's last value counts.
    """
    text = read_text(path)
    try:
        document = (
            json.loads(text)
            if path.suffix.lower() == ".json"
            else deepcopy(_parse_yaml(path, text, is_foreign))
        )
    except json.JSONDecodeError as error:
        raise BadInput(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from error
    except RecursionError as error:
        raise _too_deep_error(path) from error
    except yaml.MarkedYAMLError as error:
        _check_no_break_spaces(path, text)
        line = f", line {error.problem_mark.line + 1}," if error.problem_mark else ""
        raise BadInput(f"{path}{line} is not a valid config: {error.problem}.") from error
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, ValueError) as error:
        raise BadInput(f"{path} is not a valid config: {' '.join(str(error).split())}") from error
    if not isinstance(document, dict) or not document:
        raise BadInput(f"{path} must hold keys and their values.")
    _check_tree_size(path, document, max_values=MAX_CONFIG_BYTES)
    return {str(key): value for key, value in document.items()}


def read_text(path: Path) -> str:
    """Return the text of a config file or a script, or raise BadInput."""
    try:
        return _read_text(path)
    except OSError as error:
        raise BadInput(f"{path} cannot be read: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(
            f"{path} is not UTF-8 text (see byte {error.start}). Save it as UTF-8."
        ) from error


def read_log(path: Path, most_bytes: int) -> str:
    """Return the start of a log, in which any program may have left bytes that are not text."""
    with path.open("rb") as file:
        content = file.read(most_bytes)
    try:
        return decode(content, complete=False)
    except UnicodeDecodeError:
        return content.decode(errors="replace")


def check_limits(path: Path) -> None:
    """Raise BadInput if a YAML file is too large or too deep to hand to Hydra.

    Any other fault is left for Hydra to report.
    """
    with suppress(OSError, ValueError, yaml.YAMLError, RecursionError):
        _check_yaml_size(path, _read_text(path))


def line_of(path: Path, keys: list[str]) -> int | None:
    """Return the line on which a valid YAML file states a nested key, or None if it does not."""
    node = yaml.compose(_read_text(path), yaml.SafeLoader)
    line = None
    for key in keys:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        matches = [(name, value) for name, value in pairs if name.value == key]
        if not matches:
            return None
        name, node = matches[0]
        line = name.start_mark.line + 1
    return line


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        content = file.read(MAX_CONFIG_BYTES + 1)
    if len(content) > MAX_CONFIG_BYTES:
        raise BadInput(f"{path} is over {MAX_CONFIG_BYTES // MIB} MiB, so it is not a config file.")
    return decode(content)


@lru_cache(maxsize=64)  # A search reads the same presets again for each size that it tries.
def _parse_yaml(path: Path, text: str, is_foreign: bool) -> Any:
    _check_yaml_size(path, text)
    if is_foreign:
        return yaml.safe_load(text)
    # OmegaConf reads 3e-4 as a number and refuses a repeated key. PyYAML alone does neither.
    return OmegaConf.to_container(OmegaConf.create(text))


def _check_no_break_spaces(path: Path, text: str) -> None:
    """Raise BadInput for a no-break space around a key.

    Text that is copied from a web page has them. They look like any other space, and YAML's parser
    blames a later line.
    """
    for number, line in enumerate(text.splitlines(), start=1):
        if re.match(r"[^#:]*:?\N{NO-BREAK SPACE}", line):
            raise BadInput(
                f"{path}, line {number}, has a no-break space (U+00A0). "
                "Type an ordinary space there."
            )


def _check_yaml_size(path: Path, text: str) -> None:
    """Raise BadInput if the text is nested too deep, or has too many values.

    OmegaConf is slow, and it copies what an alias names, so a few lines can hold billions of
    values.
    """
    depth = 0
    with suppress(yaml.YAMLError):  # OmegaConf's parser says more about it
        for count, event in enumerate(yaml.parse(text, FAST_LOADER)):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_DEPTH + 1:
                raise _too_deep_error(path)
            if count > MAX_YAML_VALUES:
                raise BadInput(
                    f"{path} has over {MAX_YAML_VALUES:,} values, so it is not a config file."
                )
    may_have_aliases = "&" in text and "*" in text
    if may_have_aliases:
        _check_tree_size(path, yaml.compose(text, yaml.SafeLoader), max_values=MAX_YAML_VALUES)


def _check_tree_size(path: Path, root: Any, max_values: int) -> None:
    """Walk plain data or YAML nodes a level at a time, and raise BadInput at the first limit."""
    level = [root]
    count = 0
    for _ in range(MAX_DEPTH + 1):
        children = (child for parent in level for child in _children(parent))
        level = list(islice(children, max_values + 1))
        count += len(level)
        if count > max_values:
            raise BadInput(f"{path} has over {max_values:,} values, with its aliases written out.")
    if level:
        raise _too_deep_error(path)


def _children(parent: Any) -> Iterator[Any]:
    match parent:
        case dict():
            yield from parent.values()
        case list(items) | yaml.SequenceNode(value=items):
            yield from items
        case yaml.MappingNode(value=pairs):
            yield from (value for _, value in pairs)


def _too_deep_error(path: Path) -> BadInput:
    return BadInput(f"{path} is nested more than {MAX_DEPTH} deep, so it is not a config file.")
