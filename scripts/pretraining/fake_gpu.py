"""The tests' fake H100, with a ledger of its memory and what else the frameworks ask of it."""

import ctypes
import gc
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

from pretraining.ledger import Ledger
from pretraining.tracing import Traced
from support.fake_cuda import GPUS, Record, driver
from support.fake_cuda.tensors import Gpu, is_on_gpu, known_values

aten = torch.ops.aten
# On a GPU these return their argument, but their fake kernels make a new tensor.
IN_PLACE = (torch.ops._c10d_functional.wait_tensor.default, aten.uniform_.default)
WITHOUT_FAKE_KERNELS = (
    torch.ops.c10d.allgather_into_tensor_coalesced_.default,
    torch.ops.c10d.allreduce_coalesced_.default,
    torch.ops.c10d.reduce_scatter_tensor_coalesced_.default,
)
TRACED_STEP = 2


class CountingGpu(Gpu):
    """A fake GPU that enters each operator's results in a ledger."""

    def __init__(self) -> None:
        super().__init__(Record(), torch.device("cuda", 0))
        self.ledger = Ledger()

    def _on_gpu(self, func: Any, args: Any, kwargs: Any, tensors: Any) -> Any:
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
        for tensor in filter(is_on_gpu, tree_leaves(result)):
            kind = f"{func.__name__} {list(tensor.shape)} {tensor.dtype}"
            self.ledger.add(tensor.untyped_storage(), kind)
        return result

    def _upload(self, source: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """Return a host tensor's copy. Torch's fake kernel would try to make a real one."""
        options = {"dtype": dtype, "device": self.device}
        copy = self._on_gpu(aten.empty.memory_format, (source.shape,), options, [])
        copy.known_values = None if source.is_meta else source.to(dtype)
        return copy


class StepTraced(BaseException):
    """This ends the framework's loop. Its own handlers of exceptions let it pass."""


class StepTracer:
    """It wraps a framework's training step, and stops the run once it has traced one."""

    def __init__(self) -> None:
        self.traced: Traced | None = None
        self._steps = 0

    def wrap(self, train_step: Callable[..., Any]) -> Callable[..., Any]:
        """Return the step, with its memory counted."""

        def counted_step(*args: Any, **kwargs: Any) -> Any:
            ledger = driver.state.gpu.ledger
            gc.collect()
            ledger.reset_peak()
            result = train_step(*args, **kwargs)
            self._steps += 1
            if self._steps < TRACED_STEP:
                return result
            self.traced = Traced(ledger.peak_bytes, ledger.allocated_bytes, ledger.at_peak())
            raise StepTraced

        return counted_step

    def run(self, train: Callable[[], object]) -> Traced:
        """Run the framework's loop on the fake GPU, and return what its wrapped step took."""
        with suppress(StepTraced), driver.state.gpu:
            train()
        assert self.traced, "The framework stopped before its second step."
        return self.traced


def install(guard: ctypes.CDLL) -> None:
    """Make torch see the fake GPU, for the rest of this process's life."""
    start_process_group = dist.init_process_group
    driver.install(guard, GPUS["h100"])
    driver.state.gpu = CountingGpu()
    # Both frameworks can ask for a fake process group themselves.
    dist.init_process_group = start_process_group
    gather_objects = dist.all_gather_object
    dist.all_gather_object = lambda gathered, own, group=None: gather_objects(gathered, own)
    trace_only = torch.compile
    torch.compile = lambda *args, backend=None, **kwargs: trace_only(*args, **kwargs)
    # Without a CUDA kernel, torch would break this into operators with temporaries of their own.
    driver.state.kernels.impl("silu_backward", driver.nothing, "CUDA")
    torch.autograd.set_multithreading_enabled(False)
    _count_resizes(driver.state.gpu.ledger)
    _complete_cuda_module()


def _count_resizes(ledger: Ledger) -> None:
    resize = torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size_bytes: int) -> torch.UntypedStorage:
        resize(storage, size_bytes)
        ledger.update(storage)
        return storage

    torch.UntypedStorage.resize_ = counted_resize


def _complete_cuda_module() -> None:
    """Stand in for the random generators and the statistics, which our own trainer never uses."""
    generator = SimpleNamespace(set_state=driver.nothing, get_state=torch.cuda.get_rng_state)
    torch.cuda.default_generators = (generator,)
    torch.cuda.random.get_rng_state = lambda device=None: generator.get_state()
    torch.cuda.manual_seed = lambda seed: None
    torch.cuda.default_stream = lambda *_: driver.Stream()
    torch.cuda.memory_stats = lambda *_: defaultdict(int)
    torch.Tensor.record_stream = driver.nothing
    torch.accelerator.empty_host_cache = lambda: None
