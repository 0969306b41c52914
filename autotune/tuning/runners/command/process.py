"""A process is one run of the user's command, under a supervisor of its own."""

import os
import socket
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import psutil

from autotune.schema.template import Command
from autotune.tuning.runners.command import supervisor


class Process(Protocol):
    """This is a command that has been started, on this machine or on a Ray worker."""

    def has_exited(self) -> bool:
        """Return whether the command has ended by itself."""

    def stop(self) -> int | None:
        """End the command's whole process tree. Return its exit status if it ended by itself."""

    def pids_with_torch(self) -> list[int]:
        """Return those of its processes that have loaded torch, apart from their forks."""


StartProcess = Callable[[Command, Path], Process]
"""It starts a command, with its output appended to that log."""


class LocalProcess(Process):
    """This process runs on this machine, and does not outlive its caller."""

    def __init__(
        self, command: Command, log: Path, environment: Mapping[str, str] = os.environ
    ) -> None:
        self._is_stopped = False
        with log.open("ab") as log_file:
            self._supervisor = subprocess.Popen(
                supervisor.supervised(command.words),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                env={"PYTHONUNBUFFERED": "1", **environment, **command.environment},
                start_new_session=True,  # Ctrl-C is for the driver to handle.
            )

    def has_exited(self) -> bool:
        return self._supervisor.poll() is not None

    def stop(self) -> int | None:
        if self._is_stopped:
            return None
        # This closes the supervisor's standard input, which tells it to stop the command.
        reported_status, _ = self._supervisor.communicate()
        self._is_stopped = True
        if reported_status:
            return int(reported_status)
        # A supervisor that was killed reports nothing, so its own status stands in.
        return self._supervisor.returncode or None

    def pids_with_torch(self) -> list[int]:
        pids = []
        with suppress(psutil.Error):
            for process in psutil.Process(self._supervisor.pid).children(recursive=True):
                with suppress(psutil.Error, OSError):  # It has ended, or this is not Linux.
                    is_a_fork = process.cmdline() == psutil.Process(process.ppid()).cmdline()
                    maps = Path(f"/proc/{process.pid}/maps")
                    if not is_a_fork and b"libtorch_python" in maps.read_bytes():
                        pids.append(process.pid)
        return pids


def free_port() -> int:
    """Return a port that nothing on this machine listens on."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
