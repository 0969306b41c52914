"""This module describes each call to a collective by its size, its group and its purpose."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from autotune.schema.readings import Collective, Purpose

from ..internals.collectives import CollectiveCall
from ..parallel.meshes import Meshes


def described(call: CollectiveCall, result: object, meshes: Meshes | None) -> Collective | None:
    """Return what a finished call communicated, or None if its group has only one rank.

    Without `meshes`, all ranks are data-parallel.
    """
    first, *others = dist.get_process_group_ranks(call.group)
    if not others:
        return None
    return Collective(
        purpose=_purpose(call, meshes) if meshes else "dp",
        kind=call.kind,
        size_bytes=max(_total_bytes(call.inputs), _total_bytes(call.outputs or [result])),
        ranks=1 + len(others),
        stride=others[0] - first,
    )


def _total_bytes(values: Sequence[object]) -> int:
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


def _purpose(call: CollectiveCall, meshes: Meshes) -> Purpose:
    """Return the kind of parallelism that made the call, by the ranks of its group."""
    if call.kind == "send":
        return "pp"
    candidates: list[tuple[Purpose, DeviceMesh | None]] = []
    # ZeRO++ exchanges packed bytes, perhaps among the same ranks as cp.
    if call.kind == "all_to_all" and call.inputs[0].dtype != torch.uint8:
        candidates += [("ep", meshes.ep), ("cp", meshes.cp)]
    candidates += [("tp", meshes.tp), ("tp", meshes.expert_tp)]
    ranks = dist.get_process_group_ranks(call.group)
    for purpose, mesh in candidates:
        if mesh is not None and dist.get_process_group_ranks(mesh.get_group()) == ranks:
            return purpose
    return "dp"


def summed(collectives: Iterable[tuple[Collective, float]]) -> tuple[Collective, ...]:
    """Merge equal collectives and add up their calls, each weighted by its number of times."""
    calls: dict[Collective, float] = defaultdict(float)
    for collective, times in collectives:
        calls[replace(collective, calls=1)] += times * collective.calls
    return tuple(
        replace(collective, calls=count) for collective, count in calls.items() if count > 0
    )
