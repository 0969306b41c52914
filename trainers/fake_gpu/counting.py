"""The fake GPU with a ledger of its memory, and what else Megatron and torchtitan ask of it."""

import ctypes
import os
from collections import defaultdict
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from . import driver
from .ledger import Ledger
from .records import Properties, Record
from .tensors import Gpu, is_on_gpu, known_values

aten = torch.ops.aten
# On a GPU these return their argument, but their fake kernels make a new tensor.
IN_PLACE = (torch.ops._c10d_functional.wait_tensor.default, aten.uniform_.default)
WITHOUT_FAKE_KERNELS = (
    torch.ops.c10d.allgather_into_tensor_coalesced_.default,
    torch.ops.c10d.allreduce_coalesced_.default,
    torch.ops.c10d.reduce_scatter_tensor_coalesced_.default,
)
# A value that is not known would read as true, and the run would stop as if it had diverged.
CHECKS_OF_VALUES = (aten.isnan.default, aten.isinf.default)


class CountingGpu(Gpu):
    """A fake GPU that enters each operator's results in a ledger."""

    def __init__(self) -> None:
        super().__init__(Record(), torch.device("cuda", 0))
        self.ledger = Ledger()

    def _on_gpu(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if func in IN_PLACE:
            return args[0]
        if func in WITHOUT_FAKE_KERNELS:
            return torch._C._distributed_c10d.FakeWork().boxed()
        if func is aten.masked_select.default:  # the size of its result follows from the mask
            func, args = aten.new_empty.default, (args[0], [int(known_values(args[1]).sum())])
        if func is aten._to_copy.default and not is_on_gpu(args[0]):
            return self._upload(args[0], kwargs.get("dtype") or args[0].dtype)
        if "generator" in kwargs:
            kwargs = {**kwargs, "generator": None}
        result = super()._on_gpu(func, args, kwargs, tensors)
        if func in CHECKS_OF_VALUES:
            result.known_values = torch.tensor(False).expand(result.shape)
        if func is aten.topk.default:
            result[1].known_values = balanced_choices(result[1].shape, args[0].shape[-1])
        for tensor in filter(is_on_gpu, tree_leaves(result)):
            self._count(tensor, func)
        return result

    def _count(self, tensor: Tensor, func: Any) -> None:
        storage = tensor.untyped_storage()
        if storage in self.ledger:
            self.ledger.update(storage)
        else:
            self.ledger.add(storage, f"{func.__name__} {list(tensor.shape)} {tensor.dtype}")

    def _upload(self, source: Tensor, dtype: torch.dtype) -> Any:
        """Return a host tensor's copy. Torch's fake kernel would try to make a real one."""
        options = {"dtype": dtype, "device": self.device}
        copy = self._on_gpu(aten.empty.memory_format, (source.shape,), options, [])
        copy.known_values = None if source.is_meta else source.to(dtype)
        return copy


def balanced_choices(shape: torch.Size, options: int) -> Tensor:
    """Return the indices of a top-k that takes all the options in turn."""
    return torch.arange(shape.numel()).view(shape) % options


def install(guard: ctypes.CDLL, properties: Properties) -> CountingGpu:
    """Make torch see such a GPU for the rest of this process's life, and return it.

    Operators run on it inside `with gpu:`. Every process group is fake, whichever backend is asked
    for, and takes its place from RANK and WORLD_SIZE.
    """
    start_process_group = dist.init_process_group
    driver.install(guard, properties)
    gpu = driver.state.gpu = CountingGpu()
    _fake_every_process_group(start_process_group)
    trace_only = torch.compile
    torch.compile = lambda *args, backend=None, **kwargs: trace_only(*args, **kwargs)
    # Without a CUDA kernel, torch would break this into operators with temporaries of their own.
    driver.state.kernels.impl("silu_backward", driver.nothing, "CUDA")
    torch.autograd.set_multithreading_enabled(False)
    _count_resizes(gpu.ledger)
    _read_listed_scalars()
    _complete_cuda_module(gpu.ledger)
    return gpu


def _fake_every_process_group(real_start: Any) -> None:
    real_new_group = dist.new_group

    def start(*_: Any, **__: Any) -> None:
        real_start("fake", rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))

    def new_group(ranks: Any = None, *_: Any, **options: Any) -> Any:
        for name in ("backend", "pg_options", "device_id"):
            options.pop(name, None)
        return real_new_group(ranks, **options)

    dist.init_process_group, dist.new_group = start, new_group
    if not hasattr(dist, "ProcessGroupNCCL"):  # Megatron fills in its options
        dist.ProcessGroupNCCL = type("ProcessGroupNCCL", (), {"Options": mock.MagicMock})
    # Every peer is taken to have what this rank has.
    dist.broadcast_object_list = dist.monitored_barrier = driver.nothing


def _count_resizes(ledger: Ledger) -> None:
    resize = torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size_bytes: int) -> torch.UntypedStorage:
        resize(storage, size_bytes)
        ledger.update(storage)
        return storage

    torch.UntypedStorage.resize_ = counted_resize


def _read_listed_scalars() -> None:
    """Let `torch.tensor` take a list of the GPU's scalars. It reads them past any dispatch mode."""
    real_tensor = torch.tensor

    def tensor(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        kwargs.pop("pin_memory", None)  # It would pin past the dispatch mode too.
        if isinstance(data, list | tuple) and not torch.compiler.is_compiling():
            data = tree_map_only(FakeTensor, FakeTensor.item, data)
        return real_tensor(data, *args, **kwargs)

    torch.tensor = tensor


def _complete_cuda_module(ledger: Ledger) -> None:
    """Stand in for the random generators and the statistics, which our own trainer never uses."""
    generator = SimpleNamespace(set_state=driver.nothing, get_state=torch.cuda.get_rng_state)
    torch.cuda.default_generators = (generator,)
    torch.cuda.random.get_rng_state = lambda device=None: generator.get_state()
    torch.cuda.manual_seed = lambda seed: None
    torch.cuda.default_stream = lambda *_: driver.Stream()
    torch.cuda.memory_stats = lambda *_: defaultdict(int)
    torch.cuda.memory_allocated = lambda *_: ledger.allocated_bytes
    torch.cuda.max_memory_allocated = lambda *_: ledger.peak_bytes
    torch.cuda.device_memory_used = lambda *_: 0
    torch.cuda.nvtx.range_push = lambda message: 0
    torch.cuda.nvtx.range_pop = lambda: 0
    torch.Tensor.record_stream = driver.nothing
    torch.accelerator.empty_host_cache = lambda: None
