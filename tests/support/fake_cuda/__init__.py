"""This package runs the real trainer's GPU branches on the fake GPU of `trainers/fake_gpu`.

`FakeGpu` is the way in. The other modules import torch, so only its own process imports
them. docs/contributing.md says what a fake GPU can check.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import pytest

from autotune.schema.run import Failure, Rank, Step
from autotune.schema.units import MIB
from autotune.trainers.fake_gpu import guard, records
from autotune.trainers.fake_gpu.records import Properties

GUARD_CACHE = Path(__file__).with_name("__pycache__")
FULL = "autotune.trainers.full.train"
TIMEOUT_S = 600


# The keys are the catalogue's names.
GPUS = {
    "h100": Properties("NVIDIA H100 80GB HBM3", 81090 * MIB, 9, 0, 132, 50 * MIB),
    "b200": Properties("NVIDIA B200", 182632 * MIB, 10, 0, 148, 126 * MIB),
    "mi300x": Properties(
        "AMD Radeon Graphics", 196592 * MIB, 9, 4, 304, 4 * MIB, "gfx942:sramecc+:xnack-"
    ),
    "mi355x": Properties(
        "AMD Instinct MI355X", 294896 * MIB, 9, 5, 256, 4 * MIB, "gfx950:sramecc+:xnack-"
    ),
}


class AttentionCall(NamedTuple):
    """The shapes and the strides are those of the queries, the keys and the values."""

    operator: str
    flash_version: str | None
    shapes: list
    strides: list


@dataclass
class Record(records.Record):
    """A record says what one rank did in one run."""

    events: list = field(default_factory=list)
    graphs: int = 0
    attention: list = field(default_factory=list)
    """The `AttentionCall` of each forward pass through a fused kernel, outside compiled code."""

    @property
    def steps(self):
        return [event for event in self.events if isinstance(event, Step)]

    @property
    def failure(self):
        return next((event for event in self.events if isinstance(event, Failure)), None)


def built_guard():
    """Return the guard's library, or skip the test if it cannot be built."""
    if guard.compiler() is None:
        pytest.skip("needs a C++ compiler")
    return guard.built_guard(GUARD_CACHE / "fake-gpu")


def guard_cache():
    """Return an AUTOTUNE_CACHE_DIR that has the guard's library already."""
    built_guard()
    return str(GUARD_CACHE)


def _install(library, name):
    os.environ["OMP_NUM_THREADS"] = "1"
    loaded = guard.load_guard(library)
    from autotune.trainers.fake_gpu import driver
    from support.fake_cuda import worker

    driver.install(loaded, GPUS[name])
    worker.shorten_timing_loops()


def _record(*arguments):
    from support.fake_cuda import worker

    return worker.record(*arguments)


class FakeGpu:
    """This process sees a node of one kind of GPU. Like a worker, it stays warm between runs."""

    def __init__(self, name):
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, _install, (built_guard(), name))

    def run(self, run, entry=FULL, *, rank=0, device_index=0, steps=None, held_bytes=0, fault=None):
        """Return the `Record` of one rank.

        `steps` cuts the run short, as pruning does. Another process has `held_bytes` of the GPU.
        `fault` names a context manager in `support.fake_cuda.faults`.
        """
        place = Rank(index=rank, device_index=device_index)
        future = self._process.submit(_record, run, entry, place, steps, held_bytes, fault)
        return future.result(TIMEOUT_S)

    def close(self):
        for process in list(self._process._processes.values()):
            process.kill()  # a hung run would block a polite shutdown
        self._process.shutdown()
