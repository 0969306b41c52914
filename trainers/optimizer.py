"""Gradient clipping and AdamW, on each rank's own shards."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from autotune.schema.job import Job
from autotune.schema.recipe import Recipe

from .weights import local


class Optimizer:
    """AdamW is elementwise, so it can step plain local tensors.

    That lets one fused kernel serve every layout: torch refuses a mix of DTensors and tensors, and DTensors on
    different meshes, which tensor parallelism leaves behind.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], job: Job, recipe: Recipe, dp_mesh: DeviceMesh) -> None:
        self._parameters = list(parameters)
        self._job = job
        self._state_group = dp_mesh.get_group() if recipe.zero == 1 else None

    @cached_property
    def _shards(self) -> list[Tensor]:
        # Taken at the first step, because FSDP may move a shard until its first forward.
        return [local(parameter) for parameter in self._parameters]

    @cached_property
    def _adamw(self) -> torch.optim.Optimizer:
        job = self._job
        options: dict[str, Any] = {"lr": job.learning_rate, "eps": job.adam_eps, "betas": (0.9, 0.95), "fused": True}
        if self._state_group is None:
            return torch.optim.AdamW(self._shards, **options)
        return ZeroRedundancyOptimizer(self._shards, torch.optim.AdamW, self._state_group, **options)

    @torch.no_grad()
    def step(self) -> Tensor:
        """Clip, update and drop the gradients. Returns their norm before clipping."""
        for parameter, shard in zip(self._parameters, self._shards, strict=True):
            assert parameter.grad is not None
            shard.grad, parameter.grad = local(parameter.grad), None
        grad_norm = self._grad_norm()
        if self._job.grad_clip is not None:
            nn.utils.clip_grads_with_norm_(self._shards, self._job.grad_clip, grad_norm)
        self._adamw.step()
        self._adamw.zero_grad()
        return grad_norm

    def _grad_norm(self) -> Tensor:
        grads_by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for parameter, shard in zip(self._parameters, self._shards, strict=True):
            assert shard.grad is not None
            grads_by_copies[_copies(parameter)].append(shard.grad)
        # Summing over all ranks counts a replicated element once for each copy.
        squares = [nn.utils.get_total_norm(grads).square() / copies for copies, grads in grads_by_copies.items()]
        total = torch.stack(squares).sum()
        dist.all_reduce(total)
        return total.sqrt()


def _copies(parameter: Tensor) -> int:
    """How many ranks hold each element."""
    if not isinstance(parameter, DTensor):
        return dist.get_world_size()
    sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
    return dist.get_world_size() // math.prod(size for size, placement in sizes if not placement.is_replicate())
