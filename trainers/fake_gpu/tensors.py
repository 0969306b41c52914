"""Tensors on the GPU are fake, and those on the host are real.

A fake tensor has a shape, a dtype and a device. Torch checks those for each operator, and refuses
to mix devices as a GPU does. Integers also keep their values, since routing sizes tensors by them,
and so do the float64 figures that the ranks report.
"""

import threading
import weakref
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import DynamicOutputShapeException, FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .records import Record

aten = torch.ops.aten
BARRIER = torch.ops.c10d.barrier.default  # its tensor only picks the backend
# The fake kernels of these are slow, and change nothing.
FILLING = (aten.normal_.default, aten.copy_.default)
ALL_GATHER = torch.ops.c10d._allgather_base_.default
KNOWN_DTYPES = (torch.int64, torch.int32, torch.bool, torch.float64)
MOST_KNOWN_VALUES = 2**22


class ThreadSafeFakeMode(FakeTensorMode):
    """This fake mode keeps its `in_kernel_invocation` flag for each thread.

    While a fake kernel runs, tensors say that they are on the meta device. Other threads must not
    hear that.
    """

    _of_thread = threading.local()

    @property
    def in_kernel_invocation(self) -> bool:
        return getattr(self._of_thread, "in_kernel", False)

    @in_kernel_invocation.setter
    def in_kernel_invocation(self, value: bool) -> None:
        self._of_thread.in_kernel = value


FAKE_MODE = ThreadSafeFakeMode(allow_non_fake_inputs=True)


def is_on_gpu(tensor: object) -> bool:
    """Return whether this is a tensor on the fake GPU."""
    return isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda"


def known_values(tensor: Tensor) -> Any:
    """Return the tensor's values on the host, or None if it has none."""
    return getattr(tensor, "known_values", None) if isinstance(tensor, FakeTensor) else tensor


class Gpu(TorchDispatchMode):
    """This dispatch mode runs the operators of one rank, and notes them in its record."""

    supports_higher_order_operators = True

    def __init__(self, record: Record, device: torch.device) -> None:
        super().__init__()
        self.record = record
        self.device = device
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # on the GPU
        self.pinned_addresses: set[int] = set()
        self._lock = threading.RLock()  # it guards the fake mode's caches

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # This makes torch.tensor(..., device="cuda") copy by an operator. Each thread has its own
        # setting.
        torch._C._set_only_lift_cpu_tensors(True)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor unwraps itself, and its local operators come here
        if torch._guards.active_fake_mode() is not None or func is torch.ops.prim.device.default:
            return func(*args, **kwargs)  # DTensor infers shapes in a fake mode of its own
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if "c10d" in func.namespace and func is not BARRIER and not all(map(is_on_gpu, tensors)):
            raise RuntimeError(
                f"NCCL takes no tensor on the host's device, but {func} was given one."
            )
        target = kwargs.get("device")
        if not any(map(is_on_gpu, tensors)) and (target is None or target.type != "cuda"):
            return self._on_host(func, args, kwargs)
        with self._lock:
            return self._on_gpu(func, args, kwargs, tensors)

    def _on_host(self, func: Any, args: Any, kwargs: Any) -> Any:
        if kwargs.get("pin_memory"):
            pinned = func(*args, **{**kwargs, "pin_memory": False})
            address = pinned.untyped_storage().data_ptr()
            self.pinned_addresses.add(address)
            weakref.finalize(pinned.untyped_storage(), self.pinned_addresses.discard, address)
            return pinned
        result = func(*args, **kwargs)
        is_matrix = isinstance(result, torch.Tensor) and result.ndim >= 2
        if is_matrix and result.is_cpu and result.is_floating_point():
            self.record.host_operators.add(str(func))
        return result

    def _on_gpu(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        self.record.operators.add(str(func))
        if func is aten._local_scalar_dense.default:
            return _read(args[0]).item()
        if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return func(_read(args[0]), **kwargs)
        if func is aten.copy_.default and is_on_gpu(args[0]) != is_on_gpu(args[1]):
            return self._transfer(*args)
        if func in FILLING and args[0].is_floating_point() and all(map(is_on_gpu, tensors)):
            torch.broadcast_shapes(*(tensor.shape for tensor in tensors))  # it raises on a mismatch
            return args[0]
        if func is aten.record_stream.default:
            return None
        if func is aten._grouped_mm.default:
            # Its fake kernel takes BF16 alone, and the real one takes more.
            a, b, *others = args
            with FAKE_MODE:
                return func(a.bfloat16(), b.bfloat16(), *others, **kwargs).to(a.dtype)
        return self._on_fake_tensors(func, args, kwargs, tensors)

    def _on_fake_tensors(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        # The cache of results would keep a storage that is an argument alive.
        FAKE_MODE.cache_enabled = not any(isinstance(arg, torch.UntypedStorage) for arg in args)
        try:
            with FAKE_MODE:
                result = func(*args, **kwargs)
        except DynamicOutputShapeException:
            values = _values_of(func, args, kwargs)
            with FAKE_MODE:
                result = torch.empty(values.shape, dtype=values.dtype, device=self.device)
        outputs = [leaf for leaf in tree_leaves(result) if isinstance(leaf, FakeTensor)]
        for output in filter(is_on_gpu, outputs):
            if output.fake_device != self.device:
                raise RuntimeError(
                    f"{func} made a tensor on {output.fake_device}, another rank's device."
                )
            output.constant = None
            self.storages.add(output.untyped_storage())
        _keep_values(func, args, kwargs, tensors, outputs)
        return result

    def _transfer(self, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        source.expand_as(target)  # it raises if the shapes disagree
        on_host = source if is_on_gpu(target) else target
        if non_blocking and on_host.untyped_storage().data_ptr() in self.pinned_addresses:
            self.record.pinned_copies += 1
        elif non_blocking:
            self.record.pageable_copies += 1
        return target if is_on_gpu(target) else target.fill_(1)


def _read(tensor: Tensor) -> Any:
    """Return a GPU tensor's values. Unknown ones, such as a loss or a norm, read as 1."""
    values = known_values(tensor)
    return torch.ones(tensor.shape, dtype=tensor.dtype) if values is None else values


def _values_of(func: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of the operator on the host, from its inputs' known values."""
    args, kwargs = tree_map_only(FakeTensor, known_values, (args, kwargs))
    if "device" in kwargs:
        kwargs = {**kwargs, "device": "cpu"}
    return func(*args, **kwargs)


def _keep_values(
    func: Any, args: Any, kwargs: Any, inputs: list[Tensor], outputs: list[Any]
) -> None:
    """Attach their values to those outputs whose values can be known."""
    if func is aten.topk.default:
        outputs[1].known_values = _made_up_choices(outputs[1].shape, args[0].shape[-1])
        return
    if not outputs or any(
        output.dtype not in KNOWN_DTYPES or output.numel() > MOST_KNOWN_VALUES for output in outputs
    ):
        return
    values: list[Any]
    # In a collective, every peer is taken to send what this rank does.
    if func is ALL_GATHER:
        peers = args[0].numel() // args[1].numel()
        values = [torch.cat([_read(args[1]).flatten()] * peers).view(args[0].shape)]
    elif func.namespace == "_c10d_functional" and outputs[0].shape == inputs[0].shape:
        values = [known_values(inputs[0])]
    elif func is aten.zeros_like.default:
        values = [torch.zeros(outputs[0].shape, dtype=outputs[0].dtype)]
    elif func.namespace == "aten" and all(known_values(tensor) is not None for tensor in inputs):
        values = tree_leaves(_values_of(func, args, kwargs))
    else:
        values = [None] * len(outputs)
    for output, its_values in zip(outputs, values, strict=True):
        output.known_values = its_values


def _made_up_choices(shape: torch.Size, options: int) -> Tensor:
    """Give the experts uneven numbers of tokens, which are no multiples of a kernel's tile."""
    firsts = torch.randint(options, (*shape[:-1], 1), generator=torch.Generator().manual_seed(0))
    return (firsts + torch.arange(shape[-1])) % options
