"""A call to a collective, as its size, its group and what it is for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch.distributed as dist
from torch import Tensor

from autotune.schema.readings import Collective, Purpose

from ..internals import Call
from ..parallel.meshes import Meshes


def described(call: Call, result: object, meshes: Meshes) -> Collective | None:
    """None in a group of one."""
    first, *others = dist.get_process_group_ranks(call.group)
    if not others:
        return None
    written: Sequence[object] = call.outputs or [result]
    sizes_bytes = (
        sum(each.nbytes for each in side if isinstance(each, Tensor))
        for side in (call.inputs, written)
    )
    return Collective(
        purpose=_purpose(call, meshes),
        kind=call.kind,
        size_bytes=max(sizes_bytes),
        ranks=1 + len(others),
        stride=others[0] - first,
    )


def _purpose(call: Call, meshes: Meshes) -> Purpose:
    if call.kind == "send":
        return "pp"
    groups = {"ep": [meshes.ep], "cp": [meshes.cp]} if call.kind == "all_to_all" else {}
    ranks = dist.get_process_group_ranks(call.group)
    for purpose in ("ep", "cp", "tp"):
        for mesh in groups.get(purpose, [meshes.tp, meshes.expert_tp] * (purpose == "tp")):
            if mesh is not None and dist.get_process_group_ranks(mesh.get_group()) == ranks:
                return purpose
    return "dp"


def summed(collectives: Iterable[tuple[Collective, float]]) -> tuple[Collective, ...]:
    """Each counts so many times. Like ones are joined."""
    calls: dict[Collective, float] = defaultdict(float)
    for collective, times in collectives:
        calls[replace(collective, calls=1)] += times * collective.calls
    return tuple(
        replace(collective, calls=count) for collective, count in calls.items() if count > 0
    )
