"""This module reads torch.compile's private counters and sets its private options."""

import warnings
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.utils import counters
from torch._functorch import partitioners
from torch.distributed import _symmetric_memory
from torch.distributed.device_mesh import DeviceMesh


def graphs_compiled() -> int:
    """Return how many graphs this process has compiled so far."""
    return int(counters["stats"]["unique_graphs"])


def async_tp_options(tp_mesh: DeviceMesh) -> dict[str, Any]:
    """Return the compiler's options for asynchronous tensor parallelism.

    They cut each gather or scatter, and the matmul beside it, into pieces that overlap.
    """
    # This is deprecated as needless, but without it the compiler's pass silently changes nothing.
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        _symmetric_memory.enable_symm_mem_for_group(tp_mesh.get_group().group_name)
    return {"_micro_pipeline_tp": True}


def random_state_not_replayed() -> AbstractContextManager[Any]:
    """Return a context whose compiled code obeys `preserve_rng_state=False`.

    The compiler ignores that argument. It takes attention to be random, even without dropout, and
    saves the generator's state for it. Beside tensor parallelism, torch 2.13 then mixes that state
    up with the saved mesh, and fails.
    """
    return mock.patch.object(partitioners, "has_recomputable_rng_ops", lambda _: False)


def compiled_buffers_dispatched() -> AbstractContextManager[Any]:
    """Return a context whose compiled CPU code allocates by an operator.

    A dispatch mode sees an operator, and does not see the compiler's default shortcut.
    """

    def allocate(size: list[int], stride: list[int], dtype: torch.dtype) -> Tensor:
        return torch.empty_strided(size, stride, dtype=dtype)

    return mock.patch.object(torch._C._dynamo.guards, "_empty_strided_cpu", allocate)
