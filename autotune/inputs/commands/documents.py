"""A document is one of the user's config files, which is edited in memory with its comments.

The round-trip libraries are imported where they are used, since a plain `plan` needs neither.
"""

import json
import re
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

from autotune.inputs.files import read_mapping, read_text
from autotune.schema.errors import BadInput


def read_config(path: Path) -> dict[str, Any]:
    """Return the keys and values in a YAML, JSON or TOML file, or raise BadInput."""
    if path.suffix.lower() != ".toml":
        return read_mapping(path, is_foreign=True)
    import tomlkit.exceptions

    try:
        return tomlkit.parse(read_text(path)).unwrap()
    except tomlkit.exceptions.TOMLKitError as error:
        raise BadInput(f"{path} is not valid TOML: {error}") from error


def value_at(values: Any, key: str) -> Any:
    """Return the value under a dotted key of nested mappings, or None if there is none."""
    for name in key.split("."):
        values = values.get(name) if isinstance(values, Mapping) else None
    return values


class Document:
    """A document keeps the user's text exactly until its first edit."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.values = read_config(path)
        self._text = read_text(path)
        self._changes: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        """Return the value that the user's file has under a dotted key, or None."""
        return value_at(self.values, key)

    def set(self, key: str, value: Any) -> None:
        """Give a dotted key this value in the copy. None removes the key."""
        self._changes[key] = value

    @property
    def text(self) -> str:
        """The text of the copy."""
        if not self._changes:
            return self._text
        suffix = self.path.suffix.lower()
        if suffix == ".toml":
            import tomlkit

            return tomlkit.dumps(self._changed(tomlkit.parse(self._text)))
        if suffix == ".json":
            indent = re.search(r"^[ \t]+", self._text, re.MULTILINE)
            values = self._changed(json.loads(self._text))
            return json.dumps(values, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
        from autotune.inputs.commands.yaml_edits import edited_yaml

        return edited_yaml(self.path, self._text, self._replaced_keys(), self._changed)

    def _replaced_keys(self) -> list[str]:
        """Return the keys that are removed, or whose list or mapping is given another value."""
        return [
            key
            for key, value in self._changes.items()
            if value is None or isinstance(self.values.get(key), list | dict)
        ]

    def _changed(self, root: Any) -> Any:
        for key, value in self._changes.items():
            if value is not None:
                *parents, name = key.split(".")
                _section_at(root, parents)[name] = value
                continue
            parent, _, name = key.rpartition(".")
            section = value_at(root, parent) if parent else root
            if isinstance(section, MutableMapping):
                section.pop(name, None)
        return root


def _section_at(root: Any, names: list[str]) -> Any:
    """Return the nested mapping under these names, which is made if it is missing."""
    for name in names:
        if not isinstance(root.get(name), MutableMapping):
            root[name] = {}
        root = root[name]
    return root
