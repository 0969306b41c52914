"""The supervisor ends what is left of a Ray instance when standard input closes.

Only the driver holds that pipe. Without a supervisor, Ray's agents would outlive a killed driver
by a minute, and a stopped rank would outlive it for good.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

FOLDER_VARIABLE = "AUTOTUNE_RAY_FOLDER"
"""Every process of the instance, and no other, has the instance's folder in this variable."""


@contextmanager
def supervising(folder: str) -> Iterator[None]:
    """Start a supervisor, which cleans up the instance in this folder when the block ends."""
    with subprocess.Popen(
        [sys.executable, "-P", __file__, folder],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ):
        yield


@contextmanager
def marking_processes(folder: str) -> Iterator[None]:
    """Mark the processes that start within the block, and their children, as the instance's."""
    os.environ[FOLDER_VARIABLE] = folder
    # Without this, Ray's agents write their process titles over their environment.
    os.environ["SPT_NOENV"] = "1"
    try:
        yield
    finally:
        del os.environ[FOLDER_VARIABLE]


def _marked_processes(folder: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(FOLDER_VARIABLE) == folder:
                yield process


def main(folder: str) -> None:
    """Wait for standard input to close, then kill the marked processes and remove their folder."""
    sys.stdin.read()
    for _ in range(2):  # A process may have started another as it was killed.
        for process in _marked_processes(folder):
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
