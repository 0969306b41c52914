"""Gradient clipping and AdamW, on each rank's own shards."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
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

    def __init__(
        self,
        parameters: Iterable[nn.Parameter],
        job: Job,
        recipe: Recipe,
        dp_mesh: DeviceMesh,
        *,
        experts: tuple[Sequence[nn.Parameter], DeviceMesh] | None = None,
        tied: nn.Parameter | None = None,
    ) -> None:
        """`experts` are those of the parameters that have peers of their own, and `tied` is on another stage too."""
        self._parameters, self._job, self._recipe, self._tied = list(parameters), job, recipe, tied
        self._routed = set(experts[0] if experts else ())
        dense = [parameter for parameter in self._parameters if parameter not in self._routed]
        self._families = [(dense, dp_mesh), *([experts] if experts and experts[0] else [])]

    @cached_property
    def _shards(self) -> dict[nn.Parameter, Tensor]:
        # Taken at the first step, because FSDP may move a shard until its first forward.
        return {parameter: local(parameter) for parameter in self._parameters}

    @cached_property
    def _adamws(self) -> list[torch.optim.Optimizer]:
        job = self._job
        options: dict[str, Any] = {"lr": job.learning_rate, "eps": job.adam_eps, "betas": (0.9, 0.95), "fused": True}
        if self._recipe.zero != 1:
            return [torch.optim.AdamW(self._shards.values(), **options)]
        return [
            ZeroRedundancyOptimizer(
                [self._shards[each] for each in family], torch.optim.AdamW, mesh.get_group(), **options
            )
            for family, mesh in self._families
        ]

    @torch.no_grad()
    def step(self) -> Tensor:
        """Clip, update and drop the gradients. Returns their norm before clipping."""
        recipe = self._recipe
        for parameter, shard in self._shards.items():
            assert parameter.grad is not None
            shard.grad, parameter.grad = local(parameter.grad), None
            if parameter in self._routed and recipe.ep > recipe.tp:
                # FSDP took the mean over an expert's peers, and each of those served several data-parallel ranks.
                shard.grad /= recipe.ep // recipe.tp
        grad_norm = self._grad_norm()
        if self._job.grad_clip is not None:
            nn.utils.clip_grads_with_norm_(list(self._shards.values()), self._job.grad_clip, grad_norm)
        for adamw in self._adamws:
            adamw.step()
            adamw.zero_grad()
        return grad_norm

    def _grad_norm(self) -> Tensor:
        grads_by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for parameter, shard in self._shards.items():
            assert shard.grad is not None
            grads_by_copies[self._copies(parameter)].append(shard.grad)
        # Summing over all ranks counts a replicated element once for each copy.
        squares = [nn.utils.get_total_norm(grads).square() / copies for copies, grads in grads_by_copies.items()]
        total = torch.stack(squares).sum()
        dist.all_reduce(total)
        return total.sqrt()

    def _copies(self, parameter: Tensor) -> int:
        """How many ranks hold each element."""
        recipe = self._recipe
        ranks = dist.get_world_size() // recipe.pp * (2 if parameter is self._tied else 1)
        if parameter in self._routed:
            ranks //= max(recipe.tp, recipe.ep)
        if not isinstance(parameter, DTensor):
            return ranks
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return ranks // math.prod(size for size, placement in sizes if not placement.is_replicate())
