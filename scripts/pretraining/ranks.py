"""Run each launch on standard input in a fork of this process: python -m pretraining.ranks TARGET.

A framework keeps global state, so it runs once in a process. Forking spares its slow import.
"""

import ctypes
import faulthandler
import json
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from pretraining.tracing import RESULT, RankLaunch, Traced
from support.fake_cuda import built_guard

LOG_TAIL_CHARACTERS = 5000


def _run(train: Callable[[list[str]], Traced], launch: RankLaunch) -> None:
    os.chdir(launch["folder"])
    sys.path.insert(0, launch["folder"])
    os.environ.update(launch["environment"])
    with Path("log.txt").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    faulthandler.enable()
    Path(RESULT).write_text(json.dumps(train(launch["arguments"])))


def main(target: str) -> None:
    """Leave each launch's result in its folder, or else print the end of its log."""
    os.environ["OMP_NUM_THREADS"] = "1"
    warnings.simplefilter("ignore")  # these, and the logs, are about the GPU libraries it lacks
    logging.disable(logging.WARNING)
    guard = ctypes.CDLL(str(built_guard()))  # before torch first looks for CUDA
    from pretraining import fake_gpu
    from support.parsers import without_a_gpu

    without_a_gpu()
    fake_gpu.install(guard)  # a framework picks its device and its compiler as it is imported
    framework = import_module(f"pretraining.{target}_rank")
    for launch in json.load(sys.stdin):
        rank = multiprocessing.get_context("fork").Process(
            target=_run, args=(framework.train, launch)
        )
        rank.start()
        rank.join()
        if rank.exitcode:
            log = Path(launch["folder"], "log.txt").read_text()[-LOG_TAIL_CHARACTERS:]
            print(f"{target} {' '.join(launch['arguments'])} failed:\n{log}", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1])
