"""A log file that is still being written, read in blocks of whole lines."""

import re
from pathlib import Path

COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
BLOCK_BYTES = (
    2**22
)  # at a time, so that a command which prints without end still meets its deadline


class LogFile:
    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._unfinished_line = b""
        self.has_more = False

    def read(self, *, is_complete: bool = False) -> str:
        """Return the next lines, without colours. Only a complete log has a last line that may lack its newline."""
        block = self._file.read(BLOCK_BYTES)
        self.has_more = len(block) == BLOCK_BYTES
        # A progress bar ends its lines with a carriage return.
        unread = self._unfinished_line + block.replace(b"\r", b"\n")
        end = unread.rfind(b"\n") + 1
        if (is_complete and not self.has_more) or len(unread) - end > BLOCK_BYTES:
            end = len(unread)
        self._unfinished_line = unread[end:]
        return COLOUR.sub("", unread[:end].decode(errors="replace"))

    def close(self) -> None:
        self._file.close()
