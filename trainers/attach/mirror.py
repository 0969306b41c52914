"""The mirror decides which paths are the user's, and gives each a stand-in in the scratch folder.

It protects the output folders, and every file under the working folder that is older than the
trial.
"""

import os
import pathlib
import shutil
import stat
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

MOST_COPIED_BYTES = 256 * 2**20
"""A larger file that is opened for update is likely a memory-mapped dataset, which is only read."""
# These are the functions as they were before the guard wrapped them.
_stat, _lstat, _scandir, _mkdir = os.stat, os.lstat, os.scandir, os.mkdir


class Mirror:
    """A protected path's stand-in is at the same path under the scratch folder."""

    def __init__(self, scratch: str, folders: Iterable[str], started_s: float) -> None:
        """A file that was last changed by `started_s` is the user's."""
        self._scratch = _absolute(scratch)
        self._real_scratch = _absolute(os.path.realpath(scratch))
        self._working_folder = _absolute(".")
        self._started_s = started_s
        self._outputs: tuple[str, ...] = ()
        self._removed: tuple[str, ...] = ()
        for folder in folders:
            self.protect(folder)

    def protect(self, folder: Any) -> None:
        """Take this for an output folder from now on."""
        for prefix in (_absolute(folder), _absolute(os.path.realpath(_absolute(folder)))):
            # Data and caches lie in the working folder too, and compiled code must find them there.
            is_too_wide = self._working_folder.startswith(prefix)
            if not (is_too_wide or prefix in self._outputs or prefix.startswith(self._scratch)):
                self._outputs += (prefix,)

    def note_removed(self, path: Any) -> None:
        """Note that the script takes a path to be gone, so that an append to it starts afresh."""
        if self.is_the_users(path) and exists(path):
            self._removed += (_absolute(path),)

    def stand_in(self, path: Any) -> str:
        """Return the path's stand-in, which need not exist. A descriptor has none."""
        return f"{self._scratch}mirror{_absolute(path)[:-1]}" if is_path(path) else ""

    def new_stand_in(self, path: Any) -> str:
        """Make the folders that lead to the path's stand-in, and return the stand-in."""
        stand_in = self.stand_in(path)
        for parent in reversed(pathlib.PurePath(stand_in).parents):
            if not exists(parent):
                with suppress(FileExistsError):  # Another rank has just made it.
                    _mkdir(parent)
        return stand_in

    def is_outside_scratch(self, path: Any) -> bool:
        """Return whether this is a path, and one that may have a stand-in."""
        return is_path(path) and not _absolute(path).startswith(self._scratch)

    def is_output(self, path: Any) -> bool:
        """Return whether the path is in an output folder."""
        return is_path(path) and _absolute(path).startswith(self._outputs)

    def is_protected(self, path: Any) -> bool:
        """Return whether a write to the path must go to its stand-in."""
        return exists(self.stand_in(path)) or self.is_the_users(path)

    def is_the_users(self, path: Any) -> bool:
        """Return whether the real path must stay as it is."""
        if not self.is_outside_scratch(path):
            return False
        if self.is_output(path):
            return True
        absolute = _absolute(path)
        is_hidden = "/." in absolute[len(self._working_folder) - 1 :]  # Caches are kept there.
        return absolute.startswith(self._working_folder) and not is_hidden and self._is_old(path)

    def shows_the_users(self, path: Any) -> bool:
        """Return whether reading the path gives the user's own file, and not the trial's."""
        if exists(self.stand_in(path)):
            return self._leads_outside(self.stand_in(path)) or self.for_reading(path) is path
        return self.is_the_users(path) and exists(path)

    def for_reading(self, path: Any) -> Any:
        """Return the path's stand-in if the trial has written it, and otherwise the path."""
        stand_in = self.stand_in(path)
        if not exists(stand_in):
            return path
        is_real_folder = stat.S_ISDIR(_lstat(stand_in).st_mode) and exists(path)
        return path if is_real_folder else stand_in

    def for_writing(self, path: Any) -> Any:
        """Return where to write the path afresh."""
        if not self.is_protected(path):
            return path
        stand_in = pathlib.Path(self.new_stand_in(path))
        if self._leads_outside(stand_in.parent):  # The script has linked to a real folder.
            return self.for_writing(os.path.realpath(stand_in))
        if self._leads_outside(stand_in) and not stand_in.is_dir():
            stand_in.unlink()
        return str(stand_in)

    def for_editing(self, path: Any, *, appends: bool) -> Any:
        """Return where to change the path in place. A user's file is copied there first."""
        shown = self.for_reading(path)
        is_removed = is_path(path) and shown is path and _absolute(path).startswith(self._removed)
        if is_removed or not self.shows_the_users(path) or not stat.S_ISREG(_mode(shown)):
            return self.for_writing(path)
        if _stat(shown).st_size > MOST_COPIED_BYTES:
            return self.for_writing(path) if appends else shown
        # Other ranks may open it at the same time, and must not find half of it.
        copy = pathlib.Path(shutil.copyfile(shown, f"{self._scratch}{os.getpid()}.copy"))
        if self.shows_the_users(path):
            copy.replace(self.for_writing(path))
        return self.for_writing(path)

    def show_at(self, source: Any, path: Any) -> None:
        """Let a user's file or folder be read at another path too."""

        def link(file: Any, stand_in: Any) -> None:
            pathlib.Path(stand_in).unlink(missing_ok=True)
            pathlib.Path(stand_in).symlink_to(_absolute(self.for_reading(file))[:-1])

        _lstat(self.for_reading(source))  # This raises if there is nothing to show.
        if stat.S_ISDIR(_mode(source)):
            shutil.copytree(source, self.new_stand_in(path), copy_function=link, dirs_exist_ok=True)
        else:
            link(source, self.new_stand_in(path))

    def _leads_outside(self, stand_in: Any) -> bool:
        """Return whether a link takes a stand-in out of the scratch folder."""
        return not _absolute(os.path.realpath(stand_in)).startswith(self._real_scratch)

    def _is_old(self, path: Any) -> bool:
        """Return whether the file, or anything in the folder, is older than the trial."""
        with suppress(OSError):
            if _lstat(path).st_mtime <= self._started_s:
                return True
            with _scandir(path) as entries:
                return any(self._is_old(entry.path) for entry in entries)
        return False


def is_path(path: Any) -> bool:
    """Return whether this names a file as text, and is not a descriptor or an open file."""
    return isinstance(path, str | os.PathLike) and isinstance(os.fspath(path), str) and path != ""


def exists(path: Any) -> bool:
    """Return whether the path itself exists, whatever stand-in it has."""
    try:
        _lstat(path)
    except (OSError, ValueError):
        return False
    return True


def _mode(path: Any) -> int:
    """Return the mode of what a path leads to, or 0 if it leads nowhere."""
    try:
        return _stat(path).st_mode
    except OSError:
        return 0


def _absolute(path: Any) -> str:
    """Return the absolute path, ending in a separator. Path would call `os.stat`."""
    return os.path.join(os.path.abspath(os.path.expanduser(path)), "")  # noqa: PTH100, PTH111, PTH118
