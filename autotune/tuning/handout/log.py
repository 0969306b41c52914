"""Take the log that `tell` is given, and see whose it is and whether its run has ended."""

import re
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from autotune.schema.errors import BadInput
from autotune.schema.text import decode
from autotune.schema.units import MIB, format_bytes
from autotune.tuning.handout.record import Handout
from autotune.tuning.handout.script import ENDED, STARTED

STANDARD_INPUT = "-"
MOST_BYTES = 256 * MIB
GZIP_START = b"\x1f\x8b"
GROWTH_WAIT_S = 1
SIDE_BY_SIDE_S = 60
"""Starts that are closer than this belong to one attempt, however many they are."""
ENDED_BY_WORD = "autotune: it was told that this run has ended"
ERROR = re.compile(
    r"Traceback \(most recent call last\)|\b\w*(Error|Exception): |\berror: "
    r"|Segmentation fault|core dumped|\bKilled\b|\bAborted\b|command not found"
)


@dataclass(frozen=True, kw_only=True)
class ToldLog:
    """This is the output of one run, with what the run's script marked in it."""

    name: str
    text: str
    started_at_s: float | None = None
    """When the run started, in Unix time. A log that was not made under the script has none."""
    ended_at_s: float | None = None
    exit_status: int | None = None

    @property
    def output(self) -> str:
        """The text without the lines on its end, so that the run's own last line is the last."""
        lines = self.text.splitlines(keepends=True)
        return "".join(line for line in lines if not (ENDED.search(line) or ENDED_BY_WORD in line))

    @property
    def is_said_to_have_ended(self) -> bool:
        """Whether the user has said that the run is over, which its log need not show."""
        return ENDED_BY_WORD in self.text

    @property
    def shows_an_error(self) -> bool:
        """Whether a line looks like the reason for a crash."""
        return bool(ERROR.search(self.text))


def read_told_log(source: str, *, has_ended: bool = False) -> str:
    """Return the text of a log, or of standard input. Raise BadInput if it cannot be a run's."""
    try:
        content = _read_bytes(source)
    except OSError as error:
        raise BadInput(
            f"The log {source} cannot be read: {error.strerror}. Name the file with the run's "
            f"output, or {STANDARD_INPUT} for standard input."
        ) from error
    if len(content) > MOST_BYTES:
        raise BadInput(
            f"The log {source} is over {format_bytes(MOST_BYTES)}. Give its start, with `head`."
        )
    if content.startswith(GZIP_START):
        raise BadInput(
            f"The log {source} is compressed. Pipe it in: zcat LOG | autotune tell ... -"
        )
    try:
        text = decode(content, complete=False)
    except UnicodeDecodeError:
        text = content.decode(errors="replace")
    if has_ended:
        return f"{text}\n{ENDED_BY_WORD}\n"
    if not text.strip():
        raise BadInput(
            f"The log {source} is empty, so nothing is recorded. Tell it once the run has ended. "
            "If it never ran and will not, add --ended to record it as failed."
        )
    if source != STANDARD_INPUT and not ENDED.search(text) and _grows(Path(source), len(content)):
        raise BadInput(
            f"The log {source} is still being written, so nothing is recorded. Tell it once the "
            "run has ended, or stop the run if it has taken its steps."
        )
    return text


def log_of(handout: Handout, name: str, text: str) -> ToldLog:
    """Return the log as the handout's. Raise BadInput if it is marked as another run's."""
    starts, ends = list(STARTED.finditer(text)), list(ENDED.finditer(text))
    for mark in (*starts, *ends):
        if mark["token"] == handout.token:
            continue
        whose = f"trial {mark['number']}"
        if int(mark["number"]) == handout.number:
            whose += " of another sweep, or of one that has since begun afresh"
        raise BadInput(
            f"The log {name} has the output of {whose}, so it is not recorded as trial "
            f"{handout.number}. Give each trial a log of its own, and tell it under its number."
        )
    if not starts and not ends:
        return ToldLog(name=name, text=text)

    if handout.nodes:
        text = _without_killed_attempts(text, starts, handout.nodes)
        starts, ends = list(STARTED.finditer(text)), list(ENDED.finditer(text))
    # A run that started after another had ended is a new attempt. Nodes start side by side.
    first = max(
        (start for start in starts if _follows_an_end(start, ends)), key=_time, default=None
    )
    if first:
        text = text[first.start() :]
        starts, ends = list(STARTED.finditer(text)), list(ENDED.finditer(text))
    started_at_s = min(map(_time, starts or ends))
    if not ends:
        return ToldLog(name=name, text=text, started_at_s=started_at_s)
    return ToldLog(
        name=name,
        text=text,
        started_at_s=started_at_s,
        ended_at_s=max(map(_time, ends)),
        exit_status=next(filter(None, (int(end["status"]) for end in ends)), 0),
    )


def _without_killed_attempts(text: str, starts: list[re.Match[str]], nodes: int) -> str:
    """Return the text without the attempts that a requeued job made before its last.

    One that was killed has no end, and shows only in that there are more starts than nodes.
    """
    if len(starts) <= nodes:
        return text
    times_s = sorted(map(_time, starts))
    earliest_s = min(times_s[-nodes], times_s[-1] - SIDE_BY_SIDE_S)
    limits = [start.start() for start in starts[1:]] + [len(text)]
    return "".join(
        text[start.start() : limit]
        for start, limit in zip(starts, limits, strict=True)
        if _time(start) >= earliest_s
    )


def _follows_an_end(start: re.Match[str], ends: list[re.Match[str]]) -> bool:
    return any(end.start() < start.start() and _time(end) <= _time(start) for end in ends)


def _time(mark: re.Match[str]) -> int:
    return int(mark["time_s"])


def _read_bytes(source: str) -> bytes:
    if source == STANDARD_INPUT:
        return sys.stdin.buffer.read(MOST_BYTES + 1)
    with Path(source).open("rb") as file:
        return file.read(MOST_BYTES + 1)


def _grows(path: Path, read_bytes: int) -> bool:
    """Return whether a file grows beyond what was read. One written just now is watched a while."""
    if not path.is_file():  # It is a pipe, which has been read to its end.
        return False
    time.sleep(min(GROWTH_WAIT_S, max(0, path.stat().st_mtime + GROWTH_WAIT_S - time.time())))
    return path.stat().st_size > read_bytes
