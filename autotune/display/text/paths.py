"""Write paths as the user would type them in the current folder."""

import os
import shlex
from pathlib import Path


def shown_path(path: Path) -> str:
    """Return the path as one word for a shell.

    It is relative to the current folder, unless it lies outside and is shorter in full.
    """
    here = Path.cwd()
    full = path.absolute()
    if not full.is_relative_to(here) or ".." in full.parts:
        full = path.resolve()  # a link may lead back into this folder, and `..` follows links
    text = os.path.relpath(full, here)
    if not full.is_relative_to(here):
        text = min(text, str(full), key=len)
    if text.startswith("-"):  # it would be taken for a flag
        text = f"./{text}"
    return shlex.quote(text)
