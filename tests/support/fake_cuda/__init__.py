"""This package runs the real trainer's GPU branches on a CPU build of torch.

`FakeGpu` is the way in. The other modules change torch for good, so only its own process imports
them. docs/contributing.md says what a fake GPU can check.
"""

import hashlib
import multiprocessing
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

from autotune.schema.run import Failure, Rank, Step
from autotune.schema.units import MIB

GUARD_SOURCE = Path(__file__).with_name("guard.cpp")
GUARD_CACHE = Path(__file__).with_name("__pycache__")
FULL = "autotune.trainers.full.train"
TIMEOUT_S = 600


@dataclass(frozen=True)
class Properties:
    """This is what `torch.cuda.get_device_properties` returns, under torch's names."""

    name: str
    total_memory: int
    major: int
    minor: int
    multi_processor_count: int
    L2_cache_size: int
    gcnArchName: str = ""
    is_integrated: int = 0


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


@dataclass
class Record:
    """A record says what one rank did in one run."""

    events: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    """The calls to the caches and to the communicator, in their order."""
    graphs: int = 0
    operators: set = field(default_factory=set)
    """The operators that ran on the GPU, compiled or not."""
    host_operators: set = field(default_factory=set)
    """The operators that made a floating-point matrix on the host."""
    pinned_copies: int = 0
    """The non-blocking copies between the GPU and pinned memory."""
    pageable_copies: int = 0
    """The non-blocking copies between the GPU and other host memory."""
    bytes_left: int = 0
    """The size of the tensors that were still on the GPU when its cache was last emptied."""

    @property
    def steps(self):
        return [event for event in self.events if isinstance(event, Step)]

    @property
    def failure(self):
        return next((event for event in self.events if isinstance(event, Failure)), None)


def built_guard():
    """Return the guard's library, which is built once for each source and release of torch."""
    if shutil.which("g++") is None:
        pytest.skip("needs g++")
    torch_folder = Path(find_spec("torch").origin).parent
    gpu_libraries = ("lib/libtorch_cuda.*", "lib/libtorch_hip.*")
    if any(any(torch_folder.glob(pattern)) for pattern in gpu_libraries):
        pytest.skip("needs a CPU build of torch")
    key = hashlib.sha256(GUARD_SOURCE.read_bytes() + version("torch").encode()).hexdigest()[:16]
    library = GUARD_CACHE / f"guard-{key}.so"
    if not library.exists():
        _compile_guard(torch_folder, library)
    return library


def _compile_guard(torch_folder, library):
    GUARD_CACHE.mkdir(exist_ok=True)
    # Another test may be building it too, so it is moved into place only when it is whole.
    with tempfile.TemporaryDirectory(dir=GUARD_CACHE) as folder:
        built = Path(folder) / library.name
        command = ["g++", "-std=c++20", "-shared", "-fPIC", GUARD_SOURCE, "-o", built]
        command += [f"-I{torch_folder}/include", f"-L{torch_folder}/lib", "-lc10", "-ltorch_cpu"]
        subprocess.run([*command, f"-Wl,-rpath,{torch_folder}/lib"], check=True)
        built.replace(library)


def _install(guard, name):
    import ctypes

    os.environ["OMP_NUM_THREADS"] = "1"
    library = ctypes.CDLL(str(guard))  # before torch first looks for CUDA
    from support.fake_cuda import driver

    driver.install(library, GPUS[name])


def _record(*arguments):
    from support.fake_cuda import driver

    return driver.record(*arguments)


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
