"""Edit the text of a YAML file, and keep its comments, quotes and indents."""

import io
import re
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.util import load_yaml_guess_indent

from autotune.schema.errors import BadInput

YAML_PREAMBLE = re.compile(r"(?:[ \t]*(?:#.*)?\n)*---[ \t]*(?:#.*)?\n")
YAML_CONTENT = re.compile(r"^[ \t]*[^#\s]")  # a line that is not blank or a comment
YAML_ANCHOR = re.compile(r"[:-] +&\w")
NEVER_WRAP = 2**20  # a line width


def edited_yaml(
    path: Path, original: str, replaced_keys: list[str], change: Callable[[Any], Any]
) -> str:
    """Return a file's text after `change` has edited its values, or raise BadInput.

    `replaced_keys` are the top-level keys whose old lines stay as comments.
    """
    yaml = YAML()
    yaml.Representer = _KeepsNull
    yaml.preserve_quotes = True
    yaml.width = NEVER_WRAP
    # ruamel.yaml would drop the comments above a document's marker.
    preamble = YAML_PREAMBLE.match(original)
    stream = io.StringIO()
    stream.write(preamble[0] if preamble else "")
    try:
        text = _commented_out(original[stream.tell() :], replaced_keys)
        _, indent, dash_offset = load_yaml_guess_indent(text)
        yaml.indent(mapping=_mapping_indent(text), sequence=indent, offset=dash_offset)
        yaml.dump(change(yaml.load(text) or {}), stream)
    except YAMLError as error:
        reason = " ".join(str(error).split())
        raise BadInput(f"A copy of {path} cannot be edited: {reason}") from error
    return stream.getvalue()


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
