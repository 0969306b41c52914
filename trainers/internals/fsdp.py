"""This module has the private parts of FSDP2 that we use, and two workarounds for it."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard import _fsdp_init
from torch.distributed.fsdp._fully_shard._fsdp_collectives import (
    DefaultAllGather,
    DefaultReduceScatter,
)

__all__ = [
    "DefaultAllGather",
    "DefaultReduceScatter",
    "integer_weights_shardable",
    "parameters_of_unit",
    "replicate",
    "resharding_to",
]


def parameters_of_unit(unit: FSDPModule) -> list[torch.nn.Parameter]:
    """Return the parameters that a unit owns, in their order in its collectives' buffers."""
    group = unit._get_fsdp_state()._fsdp_param_group
    return [] if group is None else [owned.sharded_param for owned in group.fsdp_params]


@contextmanager
def resharding_to(groups: DeviceMesh) -> Iterator[int]:
    """Have `fully_shard` keep its secondary shards on this mesh.

    It yields the size to give as `reshard_after_forward`. Left alone, `fully_shard` makes new
    process groups for every layer, and hangs beside ep, whose ranks ask for different ones.
    """
    with mock.patch.object(_fsdp_init, "DeviceMesh", return_value=groups):
        yield groups.size(1)


def integer_weights_shardable() -> AbstractContextManager[Any]:
    """Return a context in which new parameters are frozen by default.

    Torch 2.11's `fully_shard` makes each shard trainable before it freezes it, and QLoRA's bytes
    cannot be trainable.
    """
    defaults = (None, False)  # data, requires_grad
    return mock.patch.object(torch.nn.Parameter.__new__, "__defaults__", defaults)
