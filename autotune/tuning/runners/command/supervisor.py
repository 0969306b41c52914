"""Runs a command, and ends its whole process tree when it exits or when standard input closes.

Only the driver holds that pipe, so a trial does not outlive even a driver that was killed. The command's output goes
to standard error, and its exit status to standard output.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
POLL_S = 0.05
GRACE_S = 10  # for a launcher to stop its ranks, on other nodes too
CANNOT_START = 127
STOPPING = (
    "\nautotune is stopping this run. What follows is its answer to SIGTERM, and no failure.\n"
)


def supervised(words: Sequence[str]) -> list[str]:
    """Return the command that runs these words under this supervisor."""
    return [sys.executable, "-P", __file__, *words]


def main(words: list[str]) -> None:
    signals: list[
        int
    ] = []  # a scheduler signals every process, and the command must not outlive this one
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    if (
        sys.platform == "linux"
    ):  # orphans then become its children: torchrun starts each rank in a session of its own
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        command = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    except OSError as error:
        sys.stderr.write(f"OSError: {words[0]} cannot be started: {error.strerror}.\n")
        status: int | None = CANNOT_START
    else:
        while (status := command.poll()) is None and not select.select([sys.stdin], [], [], POLL_S)[
            0
        ]:
            if signals:
                status = -signals[0]
                break
        if status is None:
            sys.stderr.write(STOPPING)
            sys.stderr.flush()
        _end_all()
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"" if status is None else str(status).encode())


def _end_all() -> None:
    end_s, asked = time.monotonic() + GRACE_S, set[psutil.Process]()
    # A process that is stuck in a driver cannot be killed, so even that has an end.
    while (alive := _alive(asked)) and time.monotonic() < end_s + GRACE_S:
        for process in alive:
            with suppress(psutil.Error):
                if time.monotonic() > end_s:
                    process.kill()
                elif process not in asked:
                    process.terminate()
                    process.resume()
        asked |= alive
        time.sleep(POLL_S)


def _alive(known: set[psutil.Process]) -> set[psutil.Process]:
    alive = set()
    for process in {*known, *psutil.Process().children(recursive=True)}:
        with suppress(psutil.Error):
            # One whose first thread has ended shows as a zombie, though the others may still hold its memory.
            if process.is_running() and (
                process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
            ):
                alive.add(process)
    return alive


if __name__ == "__main__":
    main(sys.argv[1:])
