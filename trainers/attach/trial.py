"""A rank reads what its trial asks from one file, and reports in another, a JSON line at a time.

`autotune/schema/reports.py` describes the reports, as the driver reads them.
"""

import json
import os
import signal
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

WAIT_FOR_DRIVER_S = 300


@dataclass
class Trial:
    """This is the trial that this process is a part of."""

    reports: str
    """The folder for the ranks' reports."""
    scratch: str
    """The folder that stands in for the user's output."""
    cache: str
    """The folder for prepared data, which all the trials of a sweep share."""
    steps: int
    """The ordinary optimizer steps to take."""
    output_folders: list[str]
    """The user's output folders, as far as the driver knows them."""
    times_any_loop: bool
    """Whether to time a script that does not use the Hugging Face Trainer."""
    longest_rows: dict[str, Any] | None
    """What an earlier run found in the data, which saves looking again."""
    started_s: float
    """When the driver described the trial, by the file system's clock."""
    uses_trainer: bool = False
    """It is set once the Trainer starts to train."""

    @classmethod
    def read(cls, path: Path) -> "Trial":
        """Return the trial that the driver described in this file."""
        return cls(**json.loads(path.read_text(encoding="utf-8")), started_s=path.stat().st_mtime)

    def mark_process(self) -> None:
        """Let the driver see that this process has the hook."""
        Path(self.reports).mkdir(exist_ok=True)
        Path(self.reports, f"{os.getpid()}.pid").touch()

    def report(self, rank: int, event: str, **fields: Any) -> None:
        """Append one event to the rank's report."""
        line = json.dumps({"event": event, **fields}, default=str)
        with Path(self.reports, f"rank-{rank}.jsonl").open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def end(self, rank: int, **fields: Any) -> NoReturn:
        """Report the end, and wait for the driver to stop the whole command.

        If the rank returned, the script would save its model. If it exited, a shell script would
        go on to its next command.
        """
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Some tools save a checkpoint on SIGTERM.
        sys.stdout.flush()
        sys.stderr.flush()
        self.report(rank, "end", **fields)
        time.sleep(WAIT_FOR_DRIVER_S)
        os._exit(1)
