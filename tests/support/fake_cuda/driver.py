"""This module fakes `torch.cuda` and NCCL, so that the trainer runs on them as it is."""

import gc
import threading
from contextlib import closing, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pkgutil import resolve_name
from types import SimpleNamespace
from unittest import mock

import torch

# These ask for a GPU's libraries as they load, so they must load while none shows.
import torch._dynamo
import torch._inductor.compile_fx
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor
from torch._dynamo.utils import counters
from torch._subclasses import fake_tensor
from torch.distributed.pipelining import schedules

from autotune.schema.units import MIB
from support.fake_cuda import Record, faults
from support.fake_cuda.kernels import registered_kernels, tracing_backend
from support.fake_cuda.tensors import FAKE_MODE, Gpu

CONTEXT_BYTES = 700 * MIB
COMMUNICATOR_BYTES = 2500 * MIB
DEVICES = 8

state = SimpleNamespace(gpu=None, kernels=None, held_bytes=0, fraction=1.0)


def nothing(*_, **__):
    return None


class Event:
    __init__ = record = wait = synchronize = nothing

    def query(self):
        return True

    def elapsed_time(self, _):
        return 1.0


class Stream:
    wait_stream = wait_event = synchronize = nothing

    def __init__(self, *_, **__):
        self.device = state.gpu.device

    def record_event(self, *_):
        return Event()

    def is_capturing(self):
        return False


class DeviceContext(nullcontext):
    """This is a class because the compiler asks `isinstance` of `torch.cuda.device`."""


def _note(call):
    state.gpu.record.calls.append(call)


def _reserved_bytes(*_):
    return sum(storage.nbytes() for storage in state.gpu.storages)


def _empty_cache():
    _note("empty_cache")
    state.gpu.record.bytes_left = _reserved_bytes()


def _set_fraction(fraction, *_):
    state.fraction = fraction


def _memory_info(properties, *_):
    _note("mem_get_info")
    own_bytes = CONTEXT_BYTES + _reserved_bytes()
    if dist.is_initialized():
        own_bytes += COMMUNICATOR_BYTES
    return max(0, properties.total_memory - state.held_bytes - own_bytes), properties.total_memory


def _register_host_memory(address, *_):
    state.gpu.pinned_addresses.add(address)
    return 0


def install(guard, properties):
    """Make torch see a node of such GPUs, for the rest of this process's life."""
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
    _shorten_timing_loops()
    gc.freeze()  # as a worker does
    gc.disable()  # it slows tracing, and the trainer collects at the end of each run


def _replace(module, name, replacement):
    """Replace a function by a new one, since the compiler's table needs each to be distinct."""
    assert hasattr(module, name), name
    setattr(module, name, lambda *args, **kwargs: replacement(*args, **kwargs))


def _install_cuda_module(guard, properties):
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


def _install_fake_tensors():
    fake_tensor.init_gpu_context = nothing
    fake_tensor.FakeTensorMode.avoid_device_init = True
    torch._C._set_only_lift_cpu_tensors(True)
    real_swap = torch.utils.swap_tensors
    storage_device = torch.UntypedStorage.device

    def swap(one, other):
        # The fake mode's weak references would forbid the swap.
        FAKE_MODE.fake_tensor_converter.tensor_memo.clear()
        real_swap(one, other)

    def device_of(storage):
        if storage in state.gpu.storages:
            return state.gpu.device
        return storage_device.__get__(storage)

    torch.utils.swap_tensors = swap
    torch.UntypedStorage.device = property(device_of)


def _install_communicator():
    real_start, real_end = dist.init_process_group, dist.destroy_process_group

    def start(backend, *, rank, world_size, device_id=None, **_):
        assert backend == "fake" or device_id == state.gpu.device
        _note(f"init_process_group({backend})")
        real_start("fake", rank=rank, world_size=world_size)

    def end():
        _note("destroy_process_group")
        real_end()

    def gather_objects(gathered, mine):
        gathered[:] = [mine] * len(gathered)

    def use_stated_shapes(_, stages, *__, **___):
        """A pipeline's stages would vote on this, and there are no peers to answer."""
        for stage in stages:
            stage._inference_mode = schedules.InferenceMode.STATIC

    dist.init_process_group, dist.destroy_process_group = start, end
    dist.all_gather_object = gather_objects
    schedules._PipelineSchedule._warmup_p2p = use_stated_shapes


def _install_compiler():
    real_compile = torch.compile
    backend = tracing_backend(lambda name: state.gpu.record.operators.add(name))

    def trace_only(function=None, options=None, **others):
        return real_compile(function, backend=backend, **others)

    torch.compile = trace_only


def _install_threads():
    """Enter the GPU's dispatch mode on every new thread, such as those that offload starts."""
    real_run = threading.Thread.run

    def run(thread):
        torch._C._push_on_torch_dispatch_stack(state.gpu)
        try:
            real_run(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread.run = run


def _load_torchao():
    """Import torchao, which must see the GPU to pick its FP8 types.

    Its MX casts must not see it, or they would import Triton.
    """
    if find_spec("torchao") is not None:
        import_module("torchao.float8.config")
        with mock.patch.object(torch.cuda, "is_available", lambda: False):
            import_module("torchao.prototype.mx_formats.kernels")


def _shorten_timing_loops():
    """Cut the timing loops short. These constants are all that is changed of the trainers."""
    from autotune.trainers import device
    from autotune.trainers.calibration import measure

    device.MATMUL_PROBE_S = 0.05
    measure.ROUNDS = measure.QUICK_ROUNDS = 1
    measure.GPU_REPEAT_S = 1e-6


def record(run, entry, rank, steps, held_bytes, fault):
    """Run one rank, and return its `Record`."""
    found = Record()
    device = torch.device("cuda", rank.device_index)
    if device != state.gpu.device:
        FAKE_MODE.cache_clear()  # it remembers which GPU a bare "cuda" meant
    state.gpu = Gpu(found, device)
    state.held_bytes = held_bytes
    graphs_before = counters["stats"]["unique_graphs"]
    planted = getattr(faults, fault)() if fault else nullcontext()
    with planted, state.gpu, closing(resolve_name(entry)(run, rank)) as events:
        for event in events:
            found.events.append(event)
            if len(found.steps) == steps:
                break
    found.graphs = counters["stats"]["unique_graphs"] - graphs_before
    return found
