"""This module watches and replaces operators, and runs them on fake tensors."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._guards import active_fake_mode
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.distributed.tensor import _sharding_prop
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = [
    "VALUE_ERRORS",
    "FakeTensorMode",
    "TorchDispatchMode",
    "active_fake_mode",
    "fake_results_uncached",
    "fake_tensors",
    "has_wrapper_subclass",
    "is_fake",
    "is_in_backward",
    "is_traceable_wrapper_subclass",
    "kernels_wrapped",
    "tree_leaves",
    "tree_map_only",
    "unset_fake_temporarily",
]

# A fake tensor raises these when an operator needs its values.
VALUE_ERRORS = (DataDependentOutputException, DynamicOutputShapeException)


def has_wrapper_subclass(types: Sequence[type]) -> bool:
    """Return whether an operator's arguments include a tensor such as a DTensor."""
    return any(hasattr(kind, "__tensor_flatten__") for kind in types)


@contextmanager
def kernels_wrapped(
    ops: Sequence[Any], device_key: str, wrapper: Callable[..., Any]
) -> Iterator[None]:
    """Replace a device's kernels for these operators in the block, on every thread.

    Each call becomes `wrapper(op, original_kernel, *arguments)`.
    """

    def wrapped(op: Any, kernel: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(op, partial(kernel.call_boxed, keys), *args, **kwargs)

    with torch.library._scoped_library(ops[0].namespace, "IMPL") as library:
        # Torch warns that a kernel is overridden.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for op in ops:
                kernel = torch.library.get_kernel(op, device_key)
                library.impl(op, partial(wrapped, op, kernel), device_key, with_keyset=True)
        yield


@contextmanager
def fake_tensors(mode: FakeTensorMode | None = None) -> Iterator[FakeTensorMode]:
    """Give the tensors that are made in the block a shape and no memory.

    Meshes and parallel plans must be made outside it. To go on with the tensors of an earlier
    block, pass the `mode` that it yielded.
    """
    mode = mode or FakeTensorMode(allow_non_fake_inputs=True)
    swap = torch.utils.swap_tensors

    def forget_and_swap(one: Tensor, other: Tensor) -> None:
        # The mode remembers new tensors by weak references, and a tensor that has one cannot be
        # swapped.
        mode.fake_tensor_converter.tensor_memo.clear()
        swap(one, other)  # type: ignore[no-untyped-call]

    # DTensor would infer its shapes in our mode, and its tensors of the global size would count as
    # the rank's.
    own_mode = mock.patch.object(_sharding_prop, "detect_fake_mode", lambda *_: None)
    with own_mode, mock.patch.object(torch.utils, "swap_tensors", forget_and_swap), mode:
        yield mode


def fake_results_uncached() -> AbstractContextManager[Any]:
    """Return a context in which the active fake mode caches no result."""
    return mock.patch.object(active_fake_mode(), "cache_enabled", False)


def is_fake(tensor: Tensor) -> bool:
    """Return whether the tensor has a shape and no values."""
    return isinstance(tensor, FakeTensor)


def is_in_backward() -> bool:
    """Return whether autograd is running this code, as it does a layer that is recomputed."""
    return bool(torch._C._current_graph_task_id() != -1)
