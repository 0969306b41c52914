"""The supervisor runs a command, and ends its process tree when it exits or standard input closes.

Only the driver holds that pipe, so a trial does not outlive even a driver that was killed. The
command's output goes to standard error, and its exit status to standard output.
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
TERMINATE_GRACE_S = 10
"""The time after SIGTERM for a launcher to stop its ranks, on other nodes too."""
KILL_GRACE_S = 10
"""The time after SIGKILL. A process that is stuck in a GPU's driver cannot be killed at all."""
CANNOT_START_STATUS = 127
STOPPING_NOTICE = (
    "\nautotune is stopping this run. What follows is its answer to SIGTERM, and no failure.\n"
)


def supervised(words: Sequence[str]) -> list[str]:
    """Return the command that runs these words under this supervisor."""
    return [sys.executable, "-P", __file__, *words]


def main(words: list[str]) -> None:
    """Run the command to its end, and print its exit status unless the driver stopped it."""
    # A job scheduler signals every process, and the command must not outlive its supervisor.
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    if sys.platform == "linux":
        # Adopt orphans as children, since torchrun starts each rank in a session of its own.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)

    try:
        command = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    except OSError as error:
        sys.stderr.write(f"OSError: {words[0]} cannot be started: {error.strerror}.\n")
        status: int | None = CANNOT_START_STATUS
    else:
        status = _wait_for(command, signals)
        if status is None:
            sys.stderr.write(STOPPING_NOTICE)
            sys.stderr.flush()
        _end_descendants()
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"" if status is None else str(status).encode())


def _wait_for(command: subprocess.Popen[bytes], signals: list[int]) -> int | None:
    """Return the command's exit status, or None if standard input closes first.

    The signal handlers append to `signals`. A signal to the supervisor counts as the command's.
    """
    while True:
        status = command.poll()
        if status is not None:
            return status
        input_is_closed, _, _ = select.select([sys.stdin], [], [], POLL_S)
        if input_is_closed:
            return None
        if signals:
            return -signals[0]


def _end_descendants() -> None:
    """Send SIGTERM to every descendant, and later SIGKILL, until none is left or time runs out."""
    kill_at_s = time.monotonic() + TERMINATE_GRACE_S
    signalled: set[psutil.Process] = set()
    while True:
        alive = _live_descendants(signalled)
        if not alive or time.monotonic() >= kill_at_s + KILL_GRACE_S:
            return
        for process in alive:
            with suppress(psutil.Error):
                if time.monotonic() > kill_at_s:
                    process.kill()
                elif process not in signalled:
                    process.terminate()
                    process.resume()  # A stopped process cannot act on SIGTERM.
        signalled |= alive
        time.sleep(POLL_S)


def _live_descendants(known: set[psutil.Process]) -> set[psutil.Process]:
    """Return those that still run, of the current descendants and of the ones known from before."""
    alive = set()
    for process in {*known, *psutil.Process().children(recursive=True)}:
        with suppress(psutil.Error):
            if _is_alive(process):
                alive.add(process)
    return alive


def _is_alive(process: psutil.Process) -> bool:
    if not process.is_running():
        return False
    # A process whose first thread has ended shows as a zombie, though its other threads may still
    # hold its memory.
    return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1


if __name__ == "__main__":
    main(sys.argv[1:])
