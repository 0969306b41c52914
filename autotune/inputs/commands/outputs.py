"""Find the folders that a command writes its results to, so that no trial writes there."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from autotune.inputs.commands.documents import read_config
from autotune.inputs.commands.shell_script import is_shell_script
from autotune.inputs.commands.words import flag_name, flag_values
from autotune.inputs.files import exists, read_text, user_path
from autotune.inputs.suffixes import READABLE_CONFIG_SUFFIXES
from autotune.schema.errors import BadInput

OUTPUT_NAME = re.compile(
    r"(?:out|output|save|log|logging|work|run|results?)_?(?:dir|path|folder)|out|output"
    r"|(?P<may_be_an_input>checkpoints?|ckpt)_?(?:dir|folder)",
    re.IGNORECASE,
)
MODEL_FILES = ("config.json", "params.json")
# This matches out_dir: str = "runs", OUT = Path(f"runs/{name}") and ("--out", default="runs").
NAMED_IN_CODE = re.compile(
    r"""(?:\b(?P<variable>\w+)(?:: *\w+)? *=|["']--(?P<flag>[\w-]+)["'][^()]*?\bdefault=)"""
    r""" *(?:[\w.]+\()?f?["'](?P<path>[^"'\n]+)["']"""
)
# Of a path with a variable in it, only the folders before that are known.
UNKNOWN_END = re.compile(r"[^/]*[{$%].*")

Named = Iterator[tuple[str, str]]
"""Names with their values."""


def output_folders(words: Sequence[str], files: Iterable[Path]) -> list[str]:
    """Return the paths that a command's words, or its code and configs, call an output.

    The hook adds the Trainer's `output_dir`, but the script may write there before it is known.
    """
    named = list(_named_by_words(words))
    for path in files:
        with suppress(BadInput):  # A file that the command cannot read is for it to report.
            named += _named_in(path)
    folders = (UNKNOWN_END.sub("", value) for name, value in named if _is_output(name, value))
    return list(dict.fromkeys(folder for folder in folders if folder.strip("/")))


def _is_output(name: str, value: str) -> bool:
    match = OUTPUT_NAME.fullmatch(name.rpartition(".")[2])
    if match and match["may_be_an_input"]:
        return not any(exists(user_path(value) / file) for file in MODEL_FILES)
    return match is not None


def _named_by_words(words: Sequence[str]) -> Named:
    for name, values in flag_values(words).items():
        yield name, "".join(values[:1])
    for word in words:  # These are Hydra's overrides, or a shell's variables.
        name, _, value = word.partition("=")
        yield name, value.strip("'\"")


def _named_in(path: Path) -> Named:
    if path.suffix == ".py":
        for match in NAMED_IN_CODE.finditer(read_text(path)):
            yield match["variable"] or flag_name(match["flag"]), match["path"]
    elif is_shell_script(path) or path.name.endswith(".env"):
        yield from _named_by_words([word.strip("'\"") for word in read_text(path).split()])
    elif path.suffix.lower() in READABLE_CONFIG_SUFFIXES:
        yield from _named_by_keys(read_config(path))


def _named_by_keys(values: Mapping[Any, Any]) -> Named:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _named_by_keys(value)
        elif isinstance(value, str):
            yield str(key), value
