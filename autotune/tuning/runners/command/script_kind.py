"""Choose the form of an export that suits the script in a template, as launch.sh would."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from autotune.frameworks.launch import LIBRARY_VARIABLE, Launch, Variant
from autotune.schema.errors import BadInput
from autotune.schema.template import Template

LONGEST_SOURCE_BYTES = 2**20


def suited_to(template: Template, launch: Launch) -> Launch:
    """Return the launch with the one command that the template's script takes."""
    variant = launch.variant
    if variant is None or not _uses_the_library(template, variant):
        return replace(launch, variant=None)
    if variant.refusal:
        raise BadInput(variant.refusal)
    return replace(launch, command=variant.command, config=variant.config, variant=None)


def _uses_the_library(template: Template, variant: Variant) -> bool:
    if library := {**os.environ, **template.variables}.get(LIBRARY_VARIABLE):
        return library == variant.library
    # A program such as `trl` is a Python script too.
    paths = [shutil.which(template.words[0]) or ""]
    paths += [word for word in template.words if word.endswith(".py")]
    return any(re.search(variant.source_pattern, _source(Path(path))) for path in paths)


def _source(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(LONGEST_SOURCE_BYTES).decode(errors="replace")
    return ""
