"""Follow a log file while it is being written."""

import re
from pathlib import Path

COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
BLOCK_BYTES = 2**22
"""One read takes this much at most, so that a command that never stops printing still times out."""


class LogFile:
    """A log file is read in blocks of whole lines.

    Attributes:
        has_more: Whether the last read took a full block, and so may have left some of the file.
    """

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._unfinished_line = b""
        self.has_more = False

    def read(self, *, is_complete: bool = False) -> str:
        """Return the next lines, without their colour codes.

        A last line that lacks its newline is held back, unless the log `is_complete`.
        """
        block = self._file.read(BLOCK_BYTES)
        self.has_more = len(block) == BLOCK_BYTES
        # A progress bar ends its lines with a carriage return.
        unread = self._unfinished_line + block.replace(b"\r", b"\n")
        end = unread.rfind(b"\n") + 1
        is_last_block = is_complete and not self.has_more
        is_endless_line = len(unread) - end > BLOCK_BYTES
        if is_last_block or is_endless_line:
            end = len(unread)
        self._unfinished_line = unread[end:]
        return COLOUR.sub("", unread[:end].decode(errors="replace"))

    def close(self) -> None:
        """Close the file."""
        self._file.close()
