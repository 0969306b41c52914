"""A test turns this trainer's faults on and off with environment variables.

FAULT names the fault, and FAULT_AT lists the micro-batch sizes that have it.
"""

import ctypes
import os
import signal
import sys
from pathlib import Path

from autotune.schema.run import Failure, Step
from support.trainers import made_up_steps


def train(run, rank):
    size = run.recipe.micro_batch
    with Path(os.environ["RUNS"]).open("a+") as runs:
        runs.write(f"{size}\n")
        runs.seek(0)
        is_first_run = runs.read().split().count(str(size)) == 1
    fault = os.environ.get("FAULT") if str(size) in os.environ.get("FAULT_AT", "").split() else None
    if fault == "busy" or (fault == "busy when repeated" and not is_first_run):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")
    if fault == "bug":
        raise ValueError("no such kernel")
    if fault == "oom":
        yield Failure(status="oom", message="CUDA out of memory")
        return
    if fault and fault.startswith("prints "):
        ctypes.CDLL(None).dprintf(2, b"%s\n", fault.removeprefix("prints ").encode())
        os.abort()
    for event in made_up_steps(run, rank):
        yield event
        if fault == "freezes" and isinstance(event, Step) and event.number == 3:
            os.kill(os.getpid(), signal.SIGSTOP)


def prints_its_settings(run, rank):
    for name, value in os.environ.items():
        if name == "NCCL_IB_HCA" or name.endswith("ALLOC_CONF"):
            sys.stdout.write(f"{name}={value}\n")
    yield from made_up_steps(run, rank)
