"""Find the user's files that a trial depends on, so that a sweep can tell when they change.

They are the files that the command names and, in turn, the code and configs that those name.
"""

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
from autotune.inputs.suffixes import CODE_SUFFIXES, CONFIG_SUFFIXES
from autotune.schema.request import Request
from autotune.schema.sweep_files import MANIFEST
from autotune.schema.template import FIELD, OF_THE_EXPORT, OF_THE_TRIAL, Template
from autotune.schema.units import MIB

SOURCE_SUFFIXES = (*CODE_SUFFIXES, *CONFIG_SUFFIXES)
CONFIG_FOLDERS = ("conf", "config", "configs")
MAX_FILES = 2000
# A larger file is taken for data. It is not read, and its size and modification time identify it.
MAX_FILE_BYTES = 2 * MIB
MISSING = "missing"  # the digest of a file that cannot be read

# These are searched for in shell text.
PATH_LIKE = re.compile(r"[\w./~+-]+")
ENTERED_FOLDER = re.compile(
    r"""(?<![\w-])(?:cd|pushd|--chdir|--directory|-C|-D)[ =]+["']?([\w./~+-]+)"""
)
MODULE_TO_RUN = re.compile(r"(?<!\S)(?:-m|--module)\s+([\w.]+)")
COMMENT = re.compile(r"(?<!\S)#.*")


def source_files(request: Request) -> list[Path]:
    """Return the files of the user's command or `trainer.entry`. The built-in trainer has none."""
    trainer = request.trainer
    if not trainer.command:
        crawler = _Crawler(sys.path)
        return crawler.crawl(_module_files(trainer.entry, crawler.import_roots))

    template = Template(trainer.command)
    python_path = template.variables.get("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    crawler = _Crawler(python_path.split(os.pathsep))
    with_fields = (*template.words, *template.variables.values())
    words = [FIELD.sub(_as_wildcard, word) for word in with_fields]
    for values in request.extra_axes.values():
        words += [value for value in values if isinstance(value, str)]
    return crawler.crawl(crawler.named_by_command(words))


def digest_of(path: Path) -> str:
    """Return a short text that changes when the file does."""
    try:
        status = path.stat()
        if status.st_size > MAX_FILE_BYTES:
            return f"{status.st_size} bytes, modified at {status.st_mtime:.0f}"
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError:
        return MISSING


def _as_wildcard(field: re.Match[str]) -> str:
    """Return a pattern for a command's field, which may choose a file, as in zero{zero}.json."""
    if field["name"] in (*OF_THE_TRIAL, *OF_THE_EXPORT):
        return "_"  # the trial's own files are not the user's
    return field["when_on"] or "*"


class _Crawler:
    """Follows references from file to file. It runs nothing, so it finds only literal names."""

    def __init__(self, python_path: Iterable[str]) -> None:
        # The command's relative paths may start from any of these.
        self._working_folders = [Path()]
        roots = dict.fromkeys([Path(), Path("src"), *map(Path, python_path)])
        # Installed packages and the standard library are tracked by their versions instead.
        self.import_roots = [root for root in roots if not _holds_installed_code(root)]

    def named_by_command(self, words: Sequence[str]) -> list[Path]:
        """Return the files that the words of a command name."""
        files = self._follow_command_line(" ".join(words))
        for word in words:
            # A path may be a whole word, follow an equals sign, or stand inside `bash -c TEXT`.
            for text in (word, word.partition("=")[2], *PATH_LIKE.findall(word)):
                for folder in self._working_folders:
                    files += _files_at(folder / user_path(text))
        self._add_script_folders(files)
        return files

    def crawl(self, first_files: Iterable[Path]) -> list[Path]:
        """Return the files, and every file that they name, directly or not."""
        by_real_path: dict[Path, Path] = {}
        queue = list(first_files)
        while queue and len(by_real_path) < MAX_FILES:
            path = Path(os.path.normpath(queue.pop(0)))
            if path.resolve() in by_real_path:
                continue
            by_real_path[path.resolve()] = path
            text = _text_of(path)
            if path.suffix == ".py":
                queue += self._named_by_python(text, path)
            elif path.suffix.lower() in SOURCE_SUFFIXES or text.startswith("#!"):
                queue += self._named_by_text(COMMENT.sub("", text), path)
        return list(by_real_path.values())

    def _follow_command_line(self, text: str) -> list[Path]:
        """Note the folders that shell text enters, and return the files of modules that it runs."""
        folders = map(user_path, ENTERED_FOLDER.findall(text))
        entered = [folder for folder in folders if exists(folder)]
        self._working_folders = list(dict.fromkeys([*entered, *self._working_folders]))
        self.import_roots = list(dict.fromkeys([*entered, *self.import_roots]))
        files = []
        for module in MODULE_TO_RUN.findall(text):
            files += _module_files(f"{module}.__main__", self.import_roots)
        return files

    def _add_script_folders(self, files: Iterable[Path]) -> None:
        """Put the folder of each Python script on the import path, as Python does."""
        folders = [file.parent for file in files if file.suffix == ".py"]
        self.import_roots = list(dict.fromkeys([*self.import_roots, *folders]))

    def _named_by_text(self, text: str, path: Path) -> list[Path]:
        files = self._follow_command_line(text)
        for word in PATH_LIKE.findall(text):
            files += self._named_by_word(word, path)
        self._add_script_folders(files)
        return files

    def _named_by_python(self, source: str, path: Path) -> Iterator[Path]:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):  # the trial will report it
            return
        for node in ast.walk(tree):
            match node:
                case ast.Import(names=aliases):
                    for alias in aliases:
                        yield from _module_files(alias.name, self.import_roots)
                case ast.ImportFrom():
                    yield from self._named_by_import_from(node, path)
                case ast.Constant(value=str(text)):
                    yield from self._named_by_word(text, path)
                case ast.keyword(arg="config_path", value=ast.Constant(value=folder)):
                    yield from _yaml_files_in(path.parent / str(folder))  # as in @hydra.main

    def _named_by_import_from(self, node: ast.ImportFrom, path: Path) -> Iterator[Path]:
        roots = self.import_roots
        if node.level:  # the import is relative
            roots = [path.parent / ("../" * (node.level - 1))]
        for alias in node.names:
            parts = [part for part in (node.module, alias.name) if part and part != "*"]
            yield from _module_files(".".join(parts), roots)

    def _named_by_word(self, word: str, named_in: Path) -> list[Path]:
        """Return the code or config that a word names, from a working folder or its file's own."""
        if not word.lower().endswith((*SOURCE_SUFFIXES, "/bin/activate")):
            return []
        # "$ROOT/train.py" arrives as "ROOT/train.py", and "$(dirname $0)/train.py" as "/train.py".
        after_variable = word.partition("/")[2]
        for name in (user_path(word), Path(after_variable)):
            candidates = [folder / name for folder in (*self._working_folders, named_in.parent)]
            files = [path for path in candidates if _is_file(path)]
            if files:
                return files
        return []


def _holds_installed_code(folder: Path) -> bool:
    return any(folder.glob("*.dist-info")) or (folder / "os.py").exists()


def _files_at(path: Path) -> list[Path]:
    """Return the file itself, the matches of its wildcard, or the YAML files of a config folder."""
    if "*" in str(path) and path.suffix.lower() in SOURCE_SUFFIXES:
        pattern = "*".join(map(glob.escape, str(path).split("*")))
        # Path.glob takes no absolute pattern.
        return sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207
    if _is_file(path):
        return [path]
    return _yaml_files_in(path) if path.name in CONFIG_FOLDERS else []


def _yaml_files_in(folder: Path) -> list[Path]:
    if not exists(folder):
        return []
    # A folder of another name may be a whole project, so only its files and config groups count.
    patterns = ["**/*.y*ml"] if folder.name in CONFIG_FOLDERS else ["*.y*ml", "*/*.y*ml"]
    files = [file for pattern in patterns for file in sorted(folder.glob(pattern))]
    # A sweep rewrites the files in its own folder.
    return [file for file in files if not file.with_name(MANIFEST).exists()]


def _module_files(dotted_name: str, roots: Sequence[Path]) -> list[Path]:
    """Return the files that an import runs. The name's last part may be a module's attribute."""
    parts = dotted_name.split(".")
    if parts[0] == "autotune" or not all(part.isidentifier() for part in parts):
        return []
    for root in roots:
        candidates = []
        stem = root
        for part in parts:
            stem /= part
            candidates += [stem / "__init__.py", stem.with_suffix(".py")]
        files = [path for path in candidates if _is_file(path)]
        if files:
            return files
    return []


def _is_file(path: Path) -> bool:
    # Path.is_file raises for a word that is longer than any file's name.
    return os.path.isfile(path)  # noqa: PTH113


def _text_of(path: Path) -> str:
    """Return the file's text, or nothing if it is too large or cannot be read."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            return ""
        return path.read_text("utf-8-sig", errors="replace")
    except OSError:
        return ""
