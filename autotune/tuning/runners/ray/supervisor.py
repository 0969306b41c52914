"""Ends what is left of a Ray instance when standard input closes, and removes its folder.

Only the driver holds that pipe. If it is killed, Ray's agents would live on for a minute, and a stopped rank for good.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

MARK = (
    "AUTOTUNE_RAY_FOLDER"  # in the environment of every process of that instance, and of no other
)


@contextmanager
def watching(folder: str) -> Iterator[None]:
    command, unheard = [sys.executable, "-P", __file__, folder], subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=unheard, stderr=unheard, start_new_session=True
    ):
        yield


@contextmanager
def marking(folder: str) -> Iterator[None]:
    """The processes that start meanwhile, and their children, belong to the instance."""
    os.environ.update(
        {MARK: folder, "SPT_NOENV": "1"}
    )  # or Ray's agents write their titles over their environment
    try:
        yield
    finally:
        del os.environ[MARK]


def _marked(folder: str) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == folder:
                yield process


def main(folder: str) -> None:
    sys.stdin.read()
    for _ in range(2):  # one may have started another as it was killed
        for process in _marked(folder):
            with suppress(psutil.Error):
                process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
