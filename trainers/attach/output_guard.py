"""Keep a script's own writes away from the user's files, by sending them to a scratch folder.

That covers its output folders, whatever `torch.save` is told to write, and every file under the
working folder that is older than the trial. The script reads back what it wrote, and anything else
as it is. But if it looks for a checkpoint in its output folder, it finds none.
"""

import builtins
import io
import os
import pathlib
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from .patching import after_import, wrap

READERS = ("chmod", "utime", "access", "chdir", "listxattr", "getxattr", "setxattr")
# These write from compiled code, which does not go through Python's `open`.
PRETRAINED_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "peft.peft_model": "PeftModel",
}
CHECKPOINT_FILE = re.compile(r".*\.(pt|pth|ckpt)")
CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|global_step|step|epoch|iter)[-_]?\d+|last|latest")
WRITING_FLAGS = os.O_CREAT | os.O_TRUNC | os.O_APPEND
# The guard's own calls must not come back to it.
_lstat, _scandir, _mkdir = os.lstat, os.scandir, os.mkdir


class OutputGuard:
    """The guard mirrors each protected path at the same path under the scratch folder."""

    def __init__(self, scratch: str, folders: Iterable[str], started_s: float) -> None:
        """A file that was last changed by `started_s` is the user's."""
        self._scratch = _absolute(scratch)
        self._working_folder = _absolute(".")
        self._started_s = started_s
        self._outputs: tuple[str, ...] = ()
        for folder in folders:
            self.protect(folder)

    def protect(self, folder: Any) -> None:
        """Take this for an output folder from now on."""
        for prefix in (_absolute(folder), _absolute(os.path.realpath(_absolute(folder)))):
            # Data and caches lie in the working folder too, and compiled code must find them there.
            is_too_wide = self._working_folder.startswith(prefix)
            if not (is_too_wide or prefix in self._outputs or prefix.startswith(self._scratch)):
                self._outputs += (prefix,)

    def install(self) -> None:
        """Wrap the functions that scripts handle files with."""
        wrappers = {
            **dict.fromkeys(READERS, self._read),
            **dict.fromkeys(("stat", "lstat"), self._stat),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._move),
            **dict.fromkeys(("symlink", "link"), partial(self._write_second, "dst")),
            "open": self._open_descriptor,
            "mkdir": self._write,
            "scandir": self._scan,
            "listdir": self._list,
        }
        for name in wrappers.keys() & vars(os).keys():
            wrap(os, name, partial(_unless_by_descriptor, wrappers[name]))
        wrap(builtins, "open", self._open)
        wrap(io, "open", self._open)
        wrap(shutil, "rmtree", partial(_unless_by_descriptor, self._remove))
        accessor = getattr(pathlib, "_NormalAccessor", None)  # Python 3.10 has bound them there.
        for name in wrappers.keys() & vars(accessor).keys() if accessor else ():
            setattr(accessor, name, staticmethod(getattr(io if name == "open" else os, name)))

        after_import("torch", lambda torch: wrap(torch, "save", partial(self._save, "f")))
        after_import(
            "safetensors.torch",
            lambda module: wrap(module, "save_file", partial(self._write_second, "filename")),
        )
        after_import("pyarrow", lambda module: wrap(module, "memory_map", self._read))
        for module_name, class_name in PRETRAINED_CLASSES.items():
            after_import(module_name, partial(self._guard_save_pretrained, class_name))

    def _mirror(self, path: Any) -> str:
        """Return the path's stand-in, which need not exist. A descriptor has none."""
        return f"{self._scratch}mirror{_absolute(path)[:-1]}" if _is_path(path) else ""

    def _is_output(self, path: Any) -> bool:
        return _is_path(path) and _absolute(path).startswith(self._outputs)

    def _is_protected(self, path: Any) -> bool:
        return _exists(self._mirror(path)) or self._is_the_users(path)

    def _is_the_users(self, path: Any) -> bool:
        if not _is_path(path) or _absolute(path).startswith(self._scratch):
            return False
        if self._is_output(path):
            return True
        absolute = _absolute(path)
        is_hidden = "/." in absolute[len(self._working_folder) - 1 :]  # Caches are kept there.
        return absolute.startswith(self._working_folder) and not is_hidden and self._is_old(path)

    def _is_old(self, path: Any) -> bool:
        """Return whether the file, or anything in the folder, is older than the trial."""
        with suppress(OSError):
            if _lstat(path).st_mtime <= self._started_s:
                return True
            with _scandir(path) as entries:
                return any(self._is_old(entry.path) for entry in entries)
        return False

    def _for_reading(self, path: Any) -> Any:
        mirror = self._mirror(path)
        if not _exists(mirror):
            return path
        is_real_folder = stat.S_ISDIR(_lstat(mirror).st_mode) and _exists(path)
        return path if is_real_folder else mirror

    def _for_writing(self, path: Any) -> Any:
        return _with_parents(self._mirror(path)) if self._is_protected(path) else path

    def _read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._for_reading(path), *args, **kwargs)

    def _write(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._for_writing(path), *args, **kwargs)

    def _write_second(self, keyword: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap a function whose second argument, by place or by this keyword, is written."""
        if len(args) > 1:
            args = (args[0], self._for_writing(args[1]), *args[2:])
        elif keyword in kwargs:
            kwargs[keyword] = self._for_writing(kwargs[keyword])
        return original(*args, **kwargs)

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opener = self._read if "r" in mode else self._write
        return opener(original, file, mode, *args, **kwargs)

    def _open_descriptor(
        self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        opener = self._write if flags & WRITING_FLAGS else self._read
        return opener(original, path, flags, *args, **kwargs)

    def _stat(self, original: Any, path: Any, **kwargs: Any) -> Any:
        is_a_checkpoint = self._is_output(path) and CHECKPOINT_FILE.fullmatch(str(path))
        return original(
            self._mirror(path) if is_a_checkpoint else self._for_reading(path), **kwargs
        )

    def _scan(self, original: Any, path: Any = ".") -> Any:
        mirror = self._mirror(path)
        has_mirror, is_output = _exists(mirror), self._is_output(path)
        if not (has_mirror or is_output):
            return original(path)
        entries = {}
        if _exists(path) or not has_mirror:
            entries = {entry.name: entry for entry in original(path)}
        if is_output:
            entries = {name: entries[name] for name in entries if not _is_a_checkpoint(name)}
        if has_mirror:
            entries = {entry.name: entry for entry in original(mirror)} | entries
        return _Entries(entries.values())

    def _list(self, original: Any, path: Any = ".") -> Any:
        if not _is_path(path):
            return original(path)
        return [entry.name for entry in self._scan(_scandir, path)]

    def _move(self, original: Any, src: Any, dst: Any) -> Any:
        if not self._is_protected(src):
            return original(src, self._for_writing(dst))
        # The user's own file stays where it is, and what the trial wrote stays in the mirror.
        if _exists(self._mirror(src)):
            return original(self._mirror(src), _with_parents(self._mirror(dst)))
        _lstat(src)
        return pathlib.Path(_with_parents(self._mirror(dst))).symlink_to(_absolute(src)[:-1])

    def _remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        has_mirror = _exists(self._mirror(path))
        if has_mirror:
            original(self._mirror(path), *args, **kwargs)
        if not self._is_the_users(path) and (_exists(path) or not has_mirror):
            original(path, *args, **kwargs)

    def _save(self, keyword: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap `torch.save`, whose file goes to the mirror wherever it is."""
        path = args[1] if len(args) > 1 else kwargs.get(keyword)
        if _is_path(path) and not _absolute(path).startswith(self._scratch):
            pathlib.Path(_with_parents(self._mirror(path))).touch()
        return self._write_second(keyword, original, *args, **kwargs)

    def _guard_save_pretrained(self, class_name: str, module: Any) -> None:
        wrapper = partial(self._write_second, "save_directory")
        wrap(getattr(module, class_name), "save_pretrained", wrapper)


class _Entries:
    """These folder entries can stand in for the result of `os.scandir`."""

    def __init__(self, entries: Iterable[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> "_Entries":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def close(self) -> None:
        """Do nothing, since the folders have been read already."""


def _unless_by_descriptor(wrapper: Any, original: Any, *args: Any, **kwargs: Any) -> Any:
    """Leave a call alone if its path is relative to an open folder, as inside `shutil.rmtree`."""
    folders = {name: kwargs.pop(name) for name in list(kwargs) if name.endswith("dir_fd")}
    if any(folder is not None for folder in folders.values()):
        return original(*args, **kwargs, **folders)
    return wrapper(original, *args, **kwargs)


def _is_a_checkpoint(name: str) -> bool:
    return bool(CHECKPOINT_FILE.fullmatch(name) or CHECKPOINT_FOLDER.fullmatch(name))


def _is_path(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and isinstance(os.fspath(path), str) and path != ""


def _absolute(path: Any) -> str:
    """Return the absolute path, ending in a separator. Path would call `os.stat`."""
    return os.path.join(os.path.abspath(os.path.expanduser(path)), "")  # noqa: PTH100, PTH111, PTH118


def _with_parents(path: str) -> str:
    """Make the folders that lead to an absolute path, and return it."""
    for parent in reversed(pathlib.PurePath(path).parents):
        if not _exists(parent):
            with suppress(FileExistsError):  # Another rank has just made it.
                _mkdir(parent)
    return path


def _exists(path: Any) -> bool:
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True
