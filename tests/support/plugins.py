"""Write small plug-ins. Each leaves a mark beside its file whenever its code runs."""

import textwrap
from pathlib import Path

HEAD = '''\
"""A technique for a test."""
from contextlib import suppress
from autotune.schema.technique import Cost, Technique
with suppress(OSError), open(__file__ + ".ran", "a") as mark:
    mark.write("x")
class Mine(Technique):
'''
BODY_LINE = HEAD.count("\n") + 3  # where the body begins, after the name and `lossy`


def write_plugin(folder, name, body="", *, lossy=False):
    """Write the plug-in whose class has this body, and return its path."""
    folder.mkdir(parents=True, exist_ok=True)
    lines = f"name = {name!r}\nlossy = {lossy}\n{textwrap.dedent(body).strip()}\n"
    path = folder / f"{name}.py"
    path.write_text(HEAD + textwrap.indent(lines, "    "))
    return path


def has_run(path):
    return Path(f"{path}.ran").exists()


def install(site, distribution, entries):
    """Give a folder on Python's path the metadata that pip writes for these entry points."""
    info = site / f"{distribution}-1.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(f"[autotune.techniques]\n{entries}\n")
