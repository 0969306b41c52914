"""What a process printed before it failed, and the cause that this shows."""

import re
from collections.abc import Iterator

from autotune.schema import signs

EXCEPTION = re.compile(r"\b[\w.]*(Error|Exception): .*")
OTHER_ERROR = re.compile(
    r"\berror: .*"
)  # argparse's, or a harmless one such as a compiler's in a feature test
# A launcher raises this for any rank that ends badly, so it names no cause.
LAUNCHERS_EXCEPTION = re.compile(r"ChildFailedError|SignalException|srun: error: .*task")
WARNING = re.compile(r"Warning|WARNING|Retrying")
TAIL_LINES = 60
LONGEST_QUOTE = 300
LONGEST_LINE = 2000  # characters that are searched
WINDOW = 2**16  # characters at each end of a long piece of output that are searched


class Output:
    """The output of one process or launcher. A cause shows at the start or the end of it, so a flood is skipped."""

    def __init__(self) -> None:
        self._end = ""
        self.device_oom = ""
        self.host_oom = ""
        self._exception = (
            ""  # the first: when one rank goes, its peers fail with errors about their connections
        )
        self._fault = (
            ""  # the first line that shows an infrastructure fault without being an exception
        )
        self._other_error = ""
        self._signalled = False
        self._has_outside_cause = False

    def read(self, text: str) -> None:
        """Take the next whole lines."""
        self._end = (self._end + text)[-WINDOW:]
        if len(text) > 2 * WINDOW:
            text = f"{text[:WINDOW]}\n{text[-WINDOW:]}"
        for line in _lines(text):
            self._read_line(line)

    @property
    def tail(self) -> str:
        return "\n".join(list(_lines(self._end))[-TAIL_LINES:])

    @property
    def cause(self) -> str:
        """The line that best explains the failure."""
        return quoted(
            self._exception or self._fault or self._other_error or self.tail.rpartition("\n")[2]
        )

    @property
    def blames_infrastructure(self) -> bool:
        """Whether the failure comes from outside the recipe."""
        if self._has_outside_cause:
            return True
        if self._exception:
            return signs.is_infrastructure_fault(self._exception)
        return bool(self._fault) or (self._signalled and not self._other_error)

    def _read_line(self, line: str) -> None:
        if signs.HARMLESS_ERROR.search(line):
            return
        if not self.device_oom and signs.is_out_of_memory(line):
            self.device_oom = quoted(line)
        if not self.host_oom and signs.HOST_OUT_OF_MEMORY.search(line):
            self.host_oom = quoted(line)
        if signs.STOPPED_FROM_OUTSIDE.search(line):
            self._has_outside_cause = True
            self._fault = self._fault or line
        if signs.RANK_SIGNALLED.search(line):
            self._signalled = True
        elif not WARNING.search(line) and not LAUNCHERS_EXCEPTION.search(line):
            self._read_error(line)

    def _read_error(self, line: str) -> None:
        if exception := EXCEPTION.search(line):
            self._exception = self._exception or exception[0]
            if signs.STORAGE_OR_SERVICE_ERROR.search(line):
                self._has_outside_cause = True
        elif signs.is_infrastructure_fault(line):
            self._fault = self._fault or line
        elif other_error := OTHER_ERROR.search(line):
            self._other_error = self._other_error or other_error[0]


def _lines(text: str) -> Iterator[str]:
    return (line[:LONGEST_LINE] for line in text.splitlines() if line.strip())


def quoted(line: str) -> str:
    return line.strip()[:LONGEST_QUOTE]
