"""This module has FSDP2's private `replicate`, and two workarounds for `fully_shard`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp._fully_shard import _fsdp_init

__all__ = ["integer_weights_shardable", "replicate", "resharding_to"]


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
