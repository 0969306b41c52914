"""Keep a script's own writes away from the user's files, by sending them to the mirror.

That covers what the mirror protects, and whatever `torch.save` is told to write. The script reads
back what it wrote, and anything else as it is. But if it looks for a checkpoint in its output
folder, it finds none.
"""

import builtins
import importlib
import io
import os
import pathlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from .mirror import Mirror, exists, is_path
from .patching import after_import, wrap

# These leave a file's contents alone.
READERS = ("chmod", "access", "chdir", "readlink", "listxattr", "getxattr", "setxattr")
# These write from compiled code, which does not go through Python's `open`.
PRETRAINED_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "transformers.tokenization_utils_base": "PreTrainedTokenizerBase",
    "peft.peft_model": "PeftModel",
}
CHECKPOINT_FILE = re.compile(r".*\.(pt|pth|ckpt)")
CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|global_step|step|epoch|iter)[-_]?\d+|last|latest")
REPLACING_FLAGS = os.O_TRUNC | os.O_EXCL
EDITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_scandir = os.scandir  # The guard's own calls must not come back to it.


class OutputGuard:
    """The guard has a wrapper for each function that scripts handle files with."""

    def __init__(self, mirror: Mirror) -> None:
        self._mirror = mirror

    def install(self) -> None:
        """Wrap the functions, for the rest of this process."""
        wrappers = {
            **dict.fromkeys(READERS, self._read),
            **dict.fromkeys(("stat", "lstat"), self._stat),
            **dict.fromkeys(("remove", "unlink", "rmdir"), self._remove),
            **dict.fromkeys(("rename", "replace"), self._move),
            "symlink": partial(self._write_second, "dst"),
            "link": self._link,
            "open": self._open_descriptor,
            "mkdir": self._write,
            "truncate": partial(self._edit, False),
            "utime": self._set_times,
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
        # It binds os.unlink as it is imported, and a .pth file may import it before the hook runs.
        importlib.reload(tempfile)

        after_import("torch", lambda torch: wrap(torch, "save", partial(self._save, "f")))
        after_import(
            "safetensors.torch",
            lambda module: wrap(module, "save_file", partial(self._write_second, "filename")),
        )
        after_import("pyarrow", lambda module: wrap(module, "memory_map", self._read))
        for module_name, class_name in PRETRAINED_CLASSES.items():
            after_import(module_name, partial(self._guard_save_pretrained, class_name))

    def _read(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._mirror.for_reading(path), *args, **kwargs)

    def _write(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._mirror.for_writing(path), *args, **kwargs)

    def _edit(self, appends: bool, original: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        return original(self._mirror.for_editing(path, appends=appends), *args, **kwargs)

    def _set_times(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        """Leave the times of a user's file alone. Its age is what shows that it is theirs."""
        if not self._mirror.shows_the_users(path):
            self._read(original, path, *args, **kwargs)

    def _write_second(self, keyword: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap a function whose second argument, by place or by this keyword, is written."""
        if len(args) > 1:
            args = (args[0], self._mirror.for_writing(args[1]), *args[2:])
        elif keyword in kwargs:
            kwargs[keyword] = self._mirror.for_writing(kwargs[keyword])
        return original(*args, **kwargs)

    def _open(self, original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if "w" in mode or "x" in mode:
            return self._write(original, file, mode, *args, **kwargs)
        if "a" in mode or "+" in mode:
            return self._edit("a" in mode, original, file, mode, *args, **kwargs)
        return self._read(original, file, mode, *args, **kwargs)

    def _open_descriptor(
        self, original: Any, path: Any, flags: int, *args: Any, **kwargs: Any
    ) -> Any:
        if flags & REPLACING_FLAGS:
            return self._write(original, path, flags, *args, **kwargs)
        if flags & EDITING_FLAGS:
            return self._edit(bool(flags & os.O_APPEND), original, path, flags, *args, **kwargs)
        return self._read(original, path, flags, *args, **kwargs)

    def _stat(self, original: Any, path: Any, **kwargs: Any) -> Any:
        is_a_checkpoint = self._mirror.is_output(path) and CHECKPOINT_FILE.fullmatch(str(path))
        if is_a_checkpoint:
            return original(self._mirror.stand_in(path), **kwargs)
        return self._read(original, path, **kwargs)

    def _scan(self, original: Any, path: Any = ".") -> Any:
        stand_in = self._mirror.stand_in(path)
        has_stand_in, is_output = exists(stand_in), self._mirror.is_output(path)
        if not (has_stand_in or is_output):
            return original(path)
        entries = {}
        if exists(path) or not has_stand_in:
            entries = {entry.name: entry for entry in original(path)}
        if is_output:
            entries = {name: entries[name] for name in entries if not _is_a_checkpoint(name)}
        if has_stand_in:
            entries = {entry.name: entry for entry in original(stand_in)} | entries
        return _Entries(entries.values())

    def _list(self, original: Any, path: Any = ".") -> Any:
        if not is_path(path):
            return original(path)
        return [entry.name for entry in self._scan(_scandir, path)]

    def _move(self, original: Any, src: Any, dst: Any) -> Any:
        if not self._mirror.is_protected(src):
            return original(src, self._mirror.for_writing(dst))
        # The user's own file stays where it is, and what the trial wrote stays in the mirror.
        self._mirror.note_removed(src)
        if self._mirror.for_reading(src) is src:
            return self._mirror.show_at(src, dst)
        return original(self._mirror.stand_in(src), self._mirror.new_stand_in(dst))

    def _link(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        """Make no hard link to a user's file in the mirror, since a write would change both."""
        if self._mirror.shows_the_users(src) and self._mirror.is_protected(dst):
            return self._mirror.show_at(src, dst)
        return original(self._mirror.for_reading(src), self._mirror.for_writing(dst), **kwargs)

    def _remove(self, original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        self._mirror.note_removed(path)
        has_stand_in = exists(self._mirror.stand_in(path))
        if has_stand_in:
            original(self._mirror.stand_in(path), *args, **kwargs)
        if not self._mirror.is_the_users(path) and (exists(path) or not has_stand_in):
            original(path, *args, **kwargs)

    def _save(self, keyword: str, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Wrap `torch.save`, whose file goes to the mirror wherever it is."""
        path = args[1] if len(args) > 1 else kwargs.get(keyword)
        if self._mirror.is_outside_scratch(path) and not exists(self._mirror.stand_in(path)):
            pathlib.Path(self._mirror.new_stand_in(path)).touch()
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
