"""The user's files that a trial rests on: those that its command names, and the code and configs that they name."""

import ast
import glob
import hashlib
import os
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from autotune.inputs.files import exists, user_path
from autotune.schema.request import Request
from autotune.schema.result import MANIFEST
from autotune.schema.template import FIELD, OF_THE_EXPORT, OF_THE_TRIAL, Template
from autotune.schema.units import MIB

CODE_SUFFIXES = (".py", ".sh", ".bash", ".sbatch", ".slurm")
CONFIG_SUFFIXES = (
    ".yaml",
    ".yml",
    ".json",
    ".jsonnet",
    ".toml",
    ".ini",
    ".cfg",
    ".conf",
    ".gin",
    ".env",
)
MOST_FILES = 2000
MOST_READ_BYTES = (
    2 * MIB
)  # of one file. A larger one is data, and counts by its size and modification time
MISSING = "missing"
CONFIG_FOLDERS = ("conf", "config", "configs")

PATH_LIKE = re.compile(r"[\w./~+-]+")
NEW_FOLDER = re.compile(
    r"""(?<![\w-])(?:cd|pushd|--chdir|--directory|-C|-D)[ =]+["']?([\w./~+-]+)"""
)
MODULE = re.compile(r"(?<!\S)(?:-m|--module)\s+([\w.]+)")
COMMENT = re.compile(r"(?<!\S)#.*")


def source_files(request: Request) -> list[Path]:
    """Return the files of the user's command or of their own `trainer.entry`. The built-in trainer has none."""
    trainer = request.trainer
    if not trainer.command:
        search = _Search(sys.path)
        return search.with_what_they_name(_module_files(trainer.entry, search.import_roots))
    template = Template(trainer.command)
    search = _Search(
        template.variables.get("PYTHONPATH", os.environ.get("PYTHONPATH", "")).split(os.pathsep)
    )
    words = [
        FIELD.sub(_as_wildcard, word) for word in (*template.words, *template.variables.values())
    ]
    words += [
        value
        for values in request.extra_axes.values()
        for value in values
        if isinstance(value, str)
    ]
    return search.with_what_they_name(search.named_by_command(words))


def digest_of(path: Path) -> str:
    """Return a short text that changes when the file does."""
    try:
        status = path.stat()
        if status.st_size > MOST_READ_BYTES:
            return f"{status.st_size} bytes, modified at {status.st_mtime:.0f}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError:
        return MISSING


def _as_wildcard(field: re.Match[str]) -> str:
    """A field may choose a file, as in zero{zero}.json. The trial's own files are not the user's."""
    if field["name"] in (*OF_THE_TRIAL, *OF_THE_EXPORT):
        return "_"
    return field["when_on"] or "*"


class _Search:
    """A walk from file to file. It runs nothing, so it finds only what is written out."""

    def __init__(self, python_path: Iterable[str]) -> None:
        self._folders = [
            Path()
        ]  # that the command works in, and that its relative paths start from
        # Installed packages and Python's own count by their versions instead.
        self.import_roots = [
            root
            for root in dict.fromkeys([Path(), Path("src"), *map(Path, python_path)])
            if not any(root.glob("*.dist-info")) and not (root / "os.py").exists()
        ]

    def named_by_command(self, words: Sequence[str]) -> list[Path]:
        files = self._follow_command_line(" ".join(words))
        for word in words:
            # A path may be a whole word, follow an equals sign, or stand inside the text that `bash -c` runs.
            for text in (word, word.partition("=")[2], *PATH_LIKE.findall(word)):
                files += [
                    file for folder in self._folders for file in _files_at(folder / user_path(text))
                ]
        self._add_roots_of(files)
        return files

    def with_what_they_name(self, first: Iterable[Path]) -> list[Path]:
        found: dict[Path, Path] = {}  # by real path
        waiting = list(first)
        while waiting and len(found) < MOST_FILES:
            path = Path(os.path.normpath(waiting.pop(0)))
            if path.resolve() in found:
                continue
            found[path.resolve()] = path
            text = _text_of(path)
            if path.suffix == ".py":
                waiting += self._named_by_python(text, path)
            elif path.suffix in (*CODE_SUFFIXES, *CONFIG_SUFFIXES) or text.startswith("#!"):
                waiting += self._named_by_text(COMMENT.sub("", text), path)
        return list(found.values())

    def _follow_command_line(self, text: str) -> list[Path]:
        """Note the folders that shell text enters, and return the files of the modules that it runs."""
        entered = [folder for folder in map(user_path, NEW_FOLDER.findall(text)) if exists(folder)]
        self._folders = list(dict.fromkeys([*entered, *self._folders]))
        self.import_roots = list(dict.fromkeys([*entered, *self.import_roots]))
        modules = MODULE.findall(text)
        return [
            file
            for module in modules
            for file in _module_files(f"{module}.__main__", self.import_roots)
        ]

    def _add_roots_of(self, files: Iterable[Path]) -> None:
        """Python puts a script's own folder on its path."""
        folders = [file.parent for file in files if file.suffix == ".py"]
        self.import_roots = list(dict.fromkeys([*self.import_roots, *folders]))

    def _named_by_text(self, text: str, path: Path) -> list[Path]:
        files = self._follow_command_line(text)
        for word in PATH_LIKE.findall(text):
            files += self._code_or_config(word, path)
        self._add_roots_of(files)
        return files

    def _named_by_python(self, source: str, path: Path) -> Iterator[Path]:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):  # the trial will report it
            return
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _module_files(alias.name, self.import_roots)
            elif isinstance(node, ast.ImportFrom):
                roots = (
                    [path.parent.joinpath(*[".."] * (node.level - 1))]
                    if node.level
                    else self.import_roots
                )
                for alias in node.names:
                    parts = [part for part in (node.module, alias.name) if part and part != "*"]
                    yield from _module_files(".".join(parts), roots)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                yield from self._code_or_config(node.value, path)
            elif (
                isinstance(node, ast.keyword)
                and node.arg == "config_path"
                and isinstance(node.value, ast.Constant)
            ):
                yield from _yaml_files_in(path.parent / str(node.value.value))  # as in @hydra.main

    def _code_or_config(self, text: str, named_in: Path) -> list[Path]:
        """Return the file that a text names, from a working folder or from that of the file which has the text."""
        if not text.endswith((*CODE_SUFFIXES, *CONFIG_SUFFIXES, "/bin/activate")):
            return []
        # What is left of "$ROOT/train.py" is "ROOT/train.py", and of "$(dirname $0)/train.py" it is "/train.py".
        after_variable = text.partition("/")[2]
        for name in (user_path(text), Path(after_variable)):
            if files := [
                folder / name
                for folder in (*self._folders, named_in.parent)
                if _is_file(folder / name)
            ]:
                return files
        return []


def _files_at(path: Path) -> list[Path]:
    """Return the file itself, the code and configs that match its wildcard, or the YAML files in a config folder."""
    if "*" in str(path) and path.suffix in (*CODE_SUFFIXES, *CONFIG_SUFFIXES):
        pattern = "*".join(map(glob.escape, str(path).split("*")))
        return sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207 (Path's own takes no absolute pattern)
    if _is_file(path):
        return [path]
    return _yaml_files_in(path) if path.name in CONFIG_FOLDERS else []


def _yaml_files_in(folder: Path) -> list[Path]:
    """A folder of another name may be a whole project, so there only its own files and its config groups count."""
    if not exists(folder):
        return []
    patterns = ["**/*.y*ml"] if folder.name in CONFIG_FOLDERS else ["*.y*ml", "*/*.y*ml"]
    files = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    return [
        file for file in files if not file.with_name(MANIFEST).exists()
    ]  # a sweep rewrites its own


def _module_files(dotted_name: str, roots: Sequence[Path]) -> list[Path]:
    """Return the files that an import runs. The name's last part may be an attribute of the module before it."""
    parts = dotted_name.split(".")
    if parts[0] == "autotune" or not all(part.isidentifier() for part in parts):
        return []
    for root in roots:
        stems = [root.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
        files = [
            file
            for stem in stems
            for file in (stem / "__init__.py", stem.with_suffix(".py"))
            if _is_file(file)
        ]
        if files:
            return files
    return []


def _is_file(path: Path) -> bool:
    """Path's own method raises for a word that is longer than any file's name."""
    return os.path.isfile(path)  # noqa: PTH113


def _text_of(path: Path) -> str:
    try:
        return (
            path.read_text("utf-8-sig", errors="replace")
            if path.stat().st_size <= MOST_READ_BYTES
            else ""
        )
    except OSError:
        return ""
