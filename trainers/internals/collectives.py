"""This module starts collectives on any release of torch, and recognises their operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import _resolve_process_group
from torch.distributed import _functional_collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_leaves

from autotune.schema.readings import CollectiveKind

# Torch 2.13 deprecates the old names, and 2.11 lacks the new ones.
all_gather_single = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
reduce_scatter_single = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor

# Each operator's kind, and the positions of its input and its output among its arguments.
COLLECTIVES: dict[str, tuple[CollectiveKind, int, int | None]] = {
    "c10d::_allgather_base_": ("all_gather", 1, 0),
    "c10d::_reduce_scatter_base_": ("reduce_scatter", 1, 0),
    "c10d::allreduce_": ("all_reduce", 0, None),
    "c10d::alltoall_base_": ("all_to_all", 1, 0),
    "c10d::broadcast_": ("broadcast", 0, None),
    "c10d::send": ("send", 0, None),
    "_c10d_functional::all_gather_into_tensor": ("all_gather", 0, None),
    "_c10d_functional::reduce_scatter_tensor": ("reduce_scatter", 0, None),
    "_c10d_functional::all_gather_into_tensor_out": ("all_gather", 0, None),
    "_c10d_functional::all_reduce": ("all_reduce", 0, None),
    "_c10d_functional::all_reduce_": ("all_reduce", 0, None),
    "_c10d_functional::all_to_all_single": ("all_to_all", 0, None),
}
WAIT = torch.ops._c10d_functional.wait_tensor.default
ALL_GATHER = torch.ops.c10d._allgather_base_.default
# Before torch 2.13, a fake process group leaves the outputs of these unwritten.
WRITING_COLLECTIVES = [
    getattr(torch.ops.c10d, name).default
    for name in ("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "alltoall_base_")
]


def all_to_all(
    rows: Tensor, mesh: DeviceMesh, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Exchange rows with every rank, in a way that has a gradient and can be compiled.

    `sent` and `received` count the rows for each rank. By default the parts are equal.
    """
    result: Tensor = _functional_collectives.all_to_all_single(rows, received, sent, mesh)
    if isinstance(result, _functional_collectives.AsyncCollectiveTensor):
        result = result.trigger_wait()
    return result


class CollectiveCall(NamedTuple):
    """This is one call to a collective, as a dispatch mode sees it."""

    kind: CollectiveKind
    inputs: list[Tensor]
    outputs: list[Tensor]  # those that it was given to write to
    group: dist.ProcessGroup


def collective_call(op: Any, args: Sequence[Any]) -> CollectiveCall | None:
    """Return what an operator's call communicates, or None if it is not a collective."""
    known = COLLECTIVES.get(op.name())
    if known is None:
        return None
    kind, input_index, output_index = known
    outputs = [] if output_index is None else [args[output_index]]
    return CollectiveCall(kind, tree_leaves(args[input_index]), outputs, _group_of(op, args))


def _group_of(op: Any, args: Sequence[Any]) -> dist.ProcessGroup:
    if op.namespace == "c10d":
        boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        return dist.ProcessGroup.unbox(boxed)
    # A functional collective takes its group last, or the group's name.
    group: dist.ProcessGroup = args[-1]
    if isinstance(args[-1], str):
        group = _resolve_process_group(args[-1])  # type: ignore[arg-type]
    return group
