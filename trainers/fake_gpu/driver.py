"""This module fakes `torch.cuda` and NCCL, so that a trainer runs on them as it is."""

import ctypes
import gc
import threading
from contextlib import nullcontext, suppress
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

# These ask for a GPU's libraries as they load, so they must load while none shows.
import torch._dynamo
import torch._inductor.compile_fx
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor
from torch._subclasses import fake_tensor
from torch.distributed.pipelining import schedules

from .kernels import registered_kernels, tracing_backend
from .records import Properties, Record
from .tensors import FAKE_MODE, Gpu

MIB = 2**20
CONTEXT_BYTES = 700 * MIB
COMMUNICATOR_BYTES = 2500 * MIB
DEVICES = 8

state = SimpleNamespace(gpu=None, kernels=None, held_bytes=0, fraction=1.0)


def nothing(*_: Any, **__: Any) -> None:
    """Stand in for a function that has no effect on memory."""


class Event:
    """An event has always happened already."""

    __init__ = record = wait = synchronize = nothing

    def query(self) -> bool:
        return True

    def elapsed_time(self, _: object) -> float:
        return 1.0


class Stream:
    """A stream has always done its work already."""

    wait_stream = wait_event = synchronize = nothing

    def __init__(self, *_: Any, **__: Any) -> None:
        self.device = state.gpu.device

    def record_event(self, *_: Any) -> Any:
        return Event()

    def is_capturing(self) -> bool:
        return False


class DeviceContext(nullcontext[Any]):
    """This is a class because the compiler asks `isinstance` of `torch.cuda.device`."""


def _note(call: str) -> None:
    state.gpu.record.calls.append(call)


def _reserved_bytes(*_: Any) -> int:
    return sum(storage.nbytes() for storage in state.gpu.storages)


def _empty_cache() -> None:
    _note("empty_cache")
    state.gpu.record.bytes_left = _reserved_bytes()


def _set_fraction(fraction: float, *_: Any) -> None:
    state.fraction = fraction


def _memory_info(properties: Properties, *_: Any) -> tuple[int, int]:
    _note("mem_get_info")
    own_bytes = CONTEXT_BYTES + _reserved_bytes()
    if dist.is_initialized():
        own_bytes += COMMUNICATOR_BYTES
    return max(0, properties.total_memory - state.held_bytes - own_bytes), properties.total_memory


def _register_host_memory(address: int, *_: Any) -> int:
    state.gpu.pinned_addresses.add(address)
    return 0


def install(guard: ctypes.CDLL, properties: Properties) -> None:
    """Make torch see a node of such GPUs, for the rest of this process's life."""
    guard.fake_cuda_take_over()
    state.gpu = Gpu(Record(), torch.device("cuda", 0))
    state.kernels = registered_kernels()
    if properties.gcnArchName:
        torch.version.hip = "7.1.0"
    else:
        torch.version.cuda = "13.0"
    _install_cuda_module(guard, properties)
    _install_fake_tensors()
    _install_communicator()
    _install_compiler()
    _install_threads()
    _load_torchao()
    gc.freeze()  # as a worker does
    gc.disable()  # it slows tracing, and the trainer collects at the end of each run


def _replace(module: object, name: str, replacement: Any) -> None:
    """Replace a function by a new one, since the compiler's table needs each to be distinct."""
    assert hasattr(module, name), name
    setattr(module, name, lambda *args, **kwargs: replacement(*args, **kwargs))


def _install_cuda_module(guard: ctypes.CDLL, properties: Properties) -> None:
    runtime = SimpleNamespace(cudaHostRegister=_register_host_memory, cudaHostUnregister=nothing)
    replacements = {
        **dict.fromkeys(
            ["_lazy_init", "synchronize", "manual_seed_all", "set_rng_state", "check_error"],
            nothing,
        ),
        **dict.fromkeys(
            ["memory_reserved", "max_memory_reserved", "max_memory_allocated"], _reserved_bytes
        ),
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "device_count": lambda: DEVICES,
        "get_device_properties": lambda *_: properties,
        "current_device": guard.fake_cuda_get_device,
        "set_device": lambda device: guard.fake_cuda_set_device(getattr(device, "index", device)),
        "current_stream": Stream,
        "stream": nullcontext,
        "is_current_stream_capturing": lambda: False,
        "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
        "cudart": lambda: runtime,
        "empty_cache": _empty_cache,
        "mem_get_info": partial(_memory_info, properties),
        "reset_peak_memory_stats": lambda *_: _note("reset_peak"),
        "set_per_process_memory_fraction": _set_fraction,
        "get_per_process_memory_fraction": lambda *_: state.fraction,
    }
    for name, replacement in replacements.items():
        _replace(torch.cuda, name, replacement)
    _replace(torch.accelerator, "current_stream", Stream)
    torch.cuda.device, torch.cuda.Event, torch.cuda.Stream = DeviceContext, Event, Stream
    torch._C._cuda_clearCublasWorkspaces = partial(_note, "clear_cublas")
    torch._C._host_emptyCache = partial(_note, "empty_host_cache")


def _install_fake_tensors() -> None:
    fake_tensor.init_gpu_context = nothing
    fake_tensor.FakeTensorMode.avoid_device_init = True
    torch._C._set_only_lift_cpu_tensors(True)
    real_swap = torch.utils.swap_tensors
    storage_device = torch.UntypedStorage.device

    def swap(one: torch.Tensor, other: torch.Tensor) -> None:
        # The fake mode's weak references would forbid the swap.
        FAKE_MODE.fake_tensor_converter.tensor_memo.clear()
        real_swap(one, other)

    def device_of(storage: torch.UntypedStorage) -> Any:
        if storage in state.gpu.storages:
            return state.gpu.device
        return storage_device.__get__(storage)

    torch.utils.swap_tensors = swap
    torch.UntypedStorage.device = property(device_of)


def _install_communicator() -> None:
    real_start, real_end = dist.init_process_group, dist.destroy_process_group

    def start(backend: str, *, rank: int, world_size: int, device_id: Any = None, **_: Any) -> None:
        assert backend == "fake" or device_id == state.gpu.device
        _note(f"init_process_group({backend})")
        real_start("fake", rank=rank, world_size=world_size)

    def end() -> None:
        _note("destroy_process_group")
        real_end()

    def gather_objects(gathered: list[Any], mine: object, group: object = None) -> None:
        gathered[:] = [mine] * len(gathered)

    def use_stated_shapes(_: object, stages: Any, *__: Any, **___: Any) -> None:
        """A pipeline's stages would vote on this, and there are no peers to answer."""
        for stage in stages:
            stage._inference_mode = schedules.InferenceMode.STATIC

    dist.init_process_group, dist.destroy_process_group = start, end
    dist.all_gather_object = gather_objects
    schedules._PipelineSchedule._warmup_p2p = use_stated_shapes


def _install_compiler() -> None:
    real_compile = torch.compile
    backend = tracing_backend(lambda name: state.gpu.record.operators.add(name))

    def trace_only(function: Any = None, options: Any = None, **others: Any) -> Any:
        return real_compile(function, backend=backend, **others)

    torch.compile = trace_only


def _install_threads() -> None:
    """Enter the GPU's dispatch mode on every new thread, such as those that offload starts."""
    real_run = threading.Thread.run

    def run(thread: threading.Thread) -> None:
        torch._C._push_on_torch_dispatch_stack(state.gpu)
        try:
            real_run(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread.run = run


def _load_torchao() -> None:
    """Import torchao, which must see the GPU to pick its FP8 types.

    Its MX casts must not see it, or they would import Triton.
    """
    with suppress(ImportError, AttributeError):  # It is absent, or is for another torch.
        import_module("torchao.float8.config")
        with mock.patch.object(torch.cuda, "is_available", lambda: False):
            import_module("torchao.prototype.mx_formats.kernels")
