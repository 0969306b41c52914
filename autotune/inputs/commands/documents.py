"""A document is one of the user's config files, which is edited in memory with its comments."""

import io
import json
import re
from collections.abc import Mapping, MutableMapping
from itertools import pairwise
from pathlib import Path
from typing import Any

import tomlkit
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.util import load_yaml_guess_indent
from tomlkit.exceptions import TOMLKitError

from autotune.inputs.files import read_mapping, read_text
from autotune.schema.errors import BadInput

YAML_PREAMBLE = re.compile(r"(?:[ \t]*(?:#.*)?\n)*---[ \t]*(?:#.*)?\n")
YAML_CONTENT = re.compile(r"^[ \t]*[^#\s]")  # a line that is not blank or a comment
YAML_ANCHOR = re.compile(r"[:-] +&\w")
NEVER_WRAP = 2**20  # a line width


def read_config(path: Path) -> dict[str, Any]:
    """Return the keys and values in a YAML, JSON or TOML file, or raise BadInput."""
    if path.suffix.lower() != ".toml":
        return read_mapping(path, is_foreign=True)
    try:
        return tomlkit.parse(read_text(path)).unwrap()
    except TOMLKitError as error:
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
            return tomlkit.dumps(self._changed(tomlkit.parse(self._text)))
        if suffix == ".json":
            indent = re.search(r"^[ \t]+", self._text, re.MULTILINE)
            values = self._changed(json.loads(self._text))
            return json.dumps(values, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
        return self._yaml_text()

    def _yaml_text(self) -> str:
        yaml = YAML()
        yaml.Representer = _KeepsNull
        yaml.preserve_quotes = True
        yaml.width = NEVER_WRAP
        # ruamel.yaml would drop the comments above a document's marker.
        preamble = YAML_PREAMBLE.match(self._text)
        stream = io.StringIO()
        stream.write(preamble[0] if preamble else "")
        try:
            text = _commented_out(self._text[stream.tell() :], self._replaced_keys())
            _, indent, dash_offset = load_yaml_guess_indent(text)
            yaml.indent(mapping=_mapping_indent(text), sequence=indent, offset=dash_offset)
            yaml.dump(self._changed(yaml.load(text) or {}), stream)
        except YAMLError as error:
            reason = " ".join(str(error).split())
            raise BadInput(f"A copy of {self.path} cannot be edited: {reason}") from error
        return stream.getvalue()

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


class _KeepsNull(RoundTripRepresenter):
    """This writes `null`, where ruamel.yaml would leave the value empty."""


_KeepsNull.add_representer(
    type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
)


def _commented_out(text: str, keys: list[str]) -> str:
    """Return the YAML with these top-level keys made comments, and all but the last of any other.

    If ruamel.yaml took a value away, the comments up to the next key would go with it.
    """
    root = YAML().compose(text)
    if root.flow_style:  # Several keys may share a line.
        return text
    lines = io.StringIO(text).readlines()
    names = [key.value for key, _ in root.value]
    starts = [key.start_mark.line for key, _ in root.value]
    for index, (start, end) in enumerate(pairwise([*starts, len(lines)])):
        has_an_anchor = YAML_ANCHOR.search("".join(lines[start:end]))  # Another key may need it.
        if names[index] in names[index + 1 :] or (names[index] in keys and not has_an_anchor):
            lines[start:end] = [YAML_CONTENT.sub(r"# \g<0>", line) for line in lines[start:end]]
    return "".join(lines)


def _mapping_indent(text: str) -> int:
    nested_key = re.search(r"^\w[^\n#]*:[ \t]*\n( +)\w", text, re.MULTILINE)
    return len(nested_key[1]) if nested_key else 2


def _section_at(root: Any, names: list[str]) -> Any:
    """Return the nested mapping under these names, which is made if it is missing."""
    for name in names:
        if not isinstance(root.get(name), MutableMapping):
            root[name] = {}
        root = root[name]
    return root
