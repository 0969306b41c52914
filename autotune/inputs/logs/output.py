"""Find the cause of a failure in what a process printed."""

import re
from collections.abc import Iterator

from autotune.schema import signs

EXCEPTION = re.compile(r"\b[\w.]*(Error|Exception): .*")
# This may be argparse's, or a harmless one such as a compiler's in a feature test.
OTHER_ERROR = re.compile(r"\berror: .*")
# A launcher raises this for any rank that ends badly, so it names no cause.
LAUNCHER_EXCEPTION = re.compile(r"ChildFailedError|SignalException|srun: error: .*task")
WARNING = re.compile(r"Warning|WARNING|Retrying")

TAIL_LINES = 60
MAX_QUOTED_CHARS = 300
MAX_LINE_CHARS = 2000
"""Only this much of each line is searched."""
WINDOW_CHARS = 2**16
"""Only this much at each end of a long piece of output is searched."""


class ProcessOutput:
    """This scans the output of one process or launcher, and keeps the first error of each kind.

    The first matters most: when one rank goes, its peers fail with errors about their connections.
    A cause shows at the start or the end of the output, so the middle of a flood is skipped.

    Attributes:
        device_oom: The first line that says that a device ran out of memory, or "".
        host_oom: The first line that says that a host ran out of memory, or "".
    """

    def __init__(self) -> None:
        self.device_oom = ""
        self.host_oom = ""
        self._last_window = ""
        self._exception = ""
        self._infrastructure_error = ""
        self._other_error = ""
        self._rank_was_signalled = False
        self._has_outside_cause = False  # Such a cause counts even if an exception came first.

    def read(self, text: str) -> None:
        """Scan the next whole lines."""
        self._last_window = (self._last_window + text)[-WINDOW_CHARS:]
        if len(text) > 2 * WINDOW_CHARS:
            text = f"{text[:WINDOW_CHARS]}\n{text[-WINDOW_CHARS:]}"
        for line in _lines(text):
            self._read_line(line)

    @property
    def tail(self) -> str:
        """Return the last lines that are not blank."""
        return "\n".join(list(_lines(self._last_window))[-TAIL_LINES:])

    @property
    def cause(self) -> str:
        """Return the line that best explains the failure, or else the last line."""
        error = self._exception or self._infrastructure_error or self._other_error
        return shortened(error or self.tail.rpartition("\n")[2])

    @property
    def shows_infrastructure_failure(self) -> bool:
        """Return whether the failure comes from outside the recipe."""
        if self._has_outside_cause:
            return True
        if self._exception:
            return signs.is_infrastructure_fault(self._exception)
        if self._infrastructure_error:
            return True
        return self._rank_was_signalled and not self._other_error

    def _read_line(self, line: str) -> None:
        if signs.HARMLESS_ERROR.search(line):
            return
        if not self.device_oom and signs.is_out_of_memory(line):
            self.device_oom = shortened(line)
        if not self.host_oom and signs.HOST_OUT_OF_MEMORY.search(line):
            self.host_oom = shortened(line)
        if signs.STOPPED_FROM_OUTSIDE.search(line):
            self._has_outside_cause = True
            self._infrastructure_error = self._infrastructure_error or line
        if signs.RANK_SIGNALLED.search(line):
            self._rank_was_signalled = True
        elif not WARNING.search(line) and not LAUNCHER_EXCEPTION.search(line):
            self._read_error(line)

    def _read_error(self, line: str) -> None:
        if exception := EXCEPTION.search(line):
            self._exception = self._exception or exception[0]
            if signs.STORAGE_OR_SERVICE_ERROR.search(line):
                self._has_outside_cause = True
        elif signs.is_infrastructure_fault(line):
            self._infrastructure_error = self._infrastructure_error or line
        elif other_error := OTHER_ERROR.search(line):
            self._other_error = self._other_error or other_error[0]


def shortened(line: str) -> str:
    """Return a line of output, cut to a length that a message can quote."""
    return line.strip()[:MAX_QUOTED_CHARS]


def _lines(text: str) -> Iterator[str]:
    return (line[:MAX_LINE_CHARS] for line in text.splitlines() if line.strip())
