"""A job is one run in the queue, as squeue and the files that it writes show it."""

import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from autotune.inputs.logs.output import ProcessOutput
from autotune.tuning.runners.command.pool import LOG
from autotune.tuning.runners.command.process import Process
from autotune.tuning.runners.slurm.client import Listing
from autotune.tuning.runners.slurm.records import JobRecord, write_record
from autotune.tuning.runners.slurm.script import marks_of

FORGOTTEN = "no longer listed"
OWN_ENDINGS = ("COMPLETED", "FAILED", "OUT_OF_MEMORY", "TIMEOUT", FORGOTTEN)
"""In these states, the job has had the time to write how it ended."""
INTERRUPTIONS = {
    "PREEMPTED": "was preempted",
    "NODE_FAIL": "lost a node",
    "BOOT_FAIL": "had a node that did not start",
    "CANCELLED": "was cancelled from outside",
    "DEADLINE": "did not start before its deadline",
    # A job that is paused would go on, but its steps could not be timed.
    "SUSPENDED": "was suspended",
    "STOPPED": "was stopped",
}
PAUSED = ("SUSPENDED", "STOPPED")
LAST_LOG_BYTES = 2**16


@dataclass(frozen=True, kw_only=True)
class _Ending:
    """This is what the batch script wrote as it ended."""

    status: int
    at_s: float
    command_began: bool
    sizes_bytes: dict[str, int]
    """The size that the log and each report had by then."""


class Job(Process):
    """The job's own files say when it ran and how it ended, since Slurm soon forgets both.

    Attributes:
        state: Its state at the last call of squeue, or "" before the first.
        reason: Why it waits, as squeue said.
        reason_since_s: When squeue first gave that reason, by the driver's clock.
        news: What the user was last told of it.
    """

    def __init__(self, folder: Path, record: JobRecord, lag_s: float) -> None:
        """A file may show up `lag_s` after a node has written it."""
        self.folder = folder
        self.record = record
        self.state = self.reason = self.news = ""
        self.reason_since_s = time.monotonic()
        self._lag_s = lag_s
        self._marks = marks_of(folder, record.name)
        self._used_s = 0.0
        self._started_at_s: float | None = None  # in Unix time
        self._ending: _Ending | None = None
        self._end_noticed_s: float | None = None  # by the driver's clock

    def __str__(self) -> str:
        return f"job {self.record.id or self.record.name}"

    def remember(self, **changes: Any) -> None:
        """Change these fields of its record, in its folder too."""
        record = replace(self.record, **changes)
        if record != self.record:
            self.record = record
            write_record(self.folder, record)

    def take_listing(self, listing: Listing | None) -> None:
        """Take in what squeue says of the job. None means that it does not list it."""
        if listing:
            self.remember(id=listing.id)
            if listing.reason != self.reason:
                self.reason_since_s = time.monotonic()
            self.state, self.reason, self._used_s = listing.state, listing.reason, listing.used_s
        elif self.record.id and not self._is_over_for_slurm:
            self.state = FORGOTTEN
        if self._is_over_for_slurm:
            self._notice_the_end()
        elif self._ending is None:  # An squeue that a site caches may have missed a new job.
            self._end_noticed_s = None

    def read_marks(self) -> None:
        """Take in what the job has written of its start and its end."""
        # A network file system looks anew at a folder that is listed, and a file that is opened.
        with suppress(OSError):
            os.listdir(self.folder)  # noqa: PTH208
        _size_bytes(self.folder / LOG)
        if self._started_at_s is None:
            with suppress(OSError, ValueError):
                [(job_id, at_s)] = _whole_lines(self._marks.started)
                self._started_at_s = float(at_s)
                self.remember(id=job_id)
        if self._ending is None:
            with suppress(OSError, ValueError):
                (status, at_s, began), *sizes = _whole_lines(self._marks.ended)
                self._ending = _Ending(
                    status=int(status),
                    at_s=float(at_s),
                    command_began=began == "yes",
                    sizes_bytes={name: int(size) for size, name in sizes},
                )
                self._notice_the_end()

    @property
    def has_started(self) -> bool:
        """Whether it has left the queue for its nodes."""
        return self._started_at_s is not None

    @property
    def has_ended(self) -> bool:
        """Whether it is known to have let go of its nodes."""
        return self._end_noticed_s is not None and self.state not in PAUSED

    @property
    def awaits_its_last_state(self) -> bool:
        """Whether it has ended badly, and squeue has yet to say if that was Slurm's doing."""
        return bool(self._ending and self._ending.status) and not self._is_over_for_slurm

    @property
    def running_s(self) -> float:
        """The time for which it has held its nodes."""
        if self._started_at_s is None:
            return self._used_s
        if self._ending:
            end_s = self._ending.at_s
        elif not self.has_ended:
            end_s = time.time()
        else:  # It was killed outright, so the last signs of life must do.
            end_s = self._started_at_s + self._used_s
            with suppress(OSError):
                end_s = max(end_s, (self.folder / LOG).stat().st_mtime)
        return max(0, end_s - self._started_at_s)

    @property
    def is_past_its_deadline(self) -> bool:
        """Whether it has run for as long as its run may, or Slurm's time limit has ended it."""
        return self.state == "TIMEOUT" or self.running_s >= self.record.timeout_s

    @property
    def interruption(self) -> str:
        """How Slurm cut the job short for a reason that is not the run's, or else ""."""
        if self.state in INTERRUPTIONS:
            return f"Its {self} {INTERRUPTIONS[self.state]}."
        if self.state == FORGOTTEN and not self._ending and not self.is_past_its_deadline:
            return f"Its {self} left the queue without a result."
        return ""

    def has_exited(self) -> bool:
        if self._end_noticed_s is None:
            return False
        if self.state in INTERRUPTIONS or time.monotonic() > self._end_noticed_s + self._lag_s:
            return True
        if self._ending is None or self.awaits_its_last_state or not self.has_started:
            return False
        sizes_bytes = self._ending.sizes_bytes.items()
        return all(_size_bytes(self.folder / name) >= size for name, size in sizes_bytes)

    def stop(self) -> int | None:
        """Return its exit status if it ended by itself. It is cancelled once its log is read."""
        if self._end_noticed_s is None or self.is_past_its_deadline:
            return None
        return self._ending.status if self._ending else -signal.SIGKILL

    def pids_with_torch(self) -> list[int]:
        return []

    def why_command_never_began(self) -> str:
        """Return what is wrong with the settings if it ended before its command began, or ""."""
        if not self.has_ended or self.interruption or self.is_past_its_deadline:
            return ""
        if not self.has_started:
            return (
                f"Slurm's {self} ended as {self.state}, and wrote nothing to {self.folder}. Every "
                "node must see that folder at that path. Choose out= on a shared file system."
            )
        if self._ending is None or self._ending.command_began:
            return ""
        output = ProcessOutput()
        log_end = (self.folder / LOG).read_bytes()[-LAST_LOG_BYTES:]
        output.read(log_end.decode(errors="replace"))
        if output.shows_infrastructure_failure:
            return ""
        return (
            f"Slurm's {self} ended with status {self._ending.status} before its command "
            f"began. {output.cause}\nCheck launcher.setup, launcher.srun and the container. "
            f"Its log is {self.folder / LOG}."
        )

    @property
    def _is_over_for_slurm(self) -> bool:
        return self.state in (*OWN_ENDINGS, *INTERRUPTIONS)

    def _notice_the_end(self) -> None:
        self._end_noticed_s = self._end_noticed_s or time.monotonic()


def _whole_lines(path: Path) -> list[list[str]]:
    """Return the words of each line. A last line that is still being written is left out."""
    return [line.split() for line in path.read_text(errors="replace").split("\n")[:-1]]


def _size_bytes(path: Path) -> int:
    try:
        with path.open("rb") as file:
            return os.fstat(file.fileno()).st_size
    except OSError:
        return 0
