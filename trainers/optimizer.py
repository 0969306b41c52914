"""Gradient clipping and AdamW, on each rank's own shards."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from autotune.schema.job import Job
from autotune.schema.recipe import Recipe

from .adamw import adamw_for, pieces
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
    def _pieces(self) -> dict[nn.Parameter, list[Tensor]]:
        return {parameter: list(pieces(shard, self._recipe)) for parameter, shard in self._shards.items()}

    @cached_property
    def _adamws(self) -> list[torch.optim.Optimizer]:
        adamw, options = adamw_for(self._job, self._recipe)
        if self._recipe.zero != 1:
            return [adamw(self._pieces_of(self._parameters), **options)]
        return [
            ZeroRedundancyOptimizer(self._pieces_of(family), adamw, mesh.get_group(), **options)
            for family, mesh in self._families
        ]

    def _pieces_of(self, parameters: Iterable[nn.Parameter]) -> list[Tensor]:
        return [piece for parameter in parameters for piece in self._pieces[parameter]]

    def step(self) -> Tensor:
        """Clip, update and drop the gradients. Returns their norm before clipping."""
        grad_norm = self.step_if(lambda _: True)
        assert grad_norm is not None
        return grad_norm

    @torch.no_grad()
    def step_if(self, accepts: Callable[[Tensor], bool], loss_scale: float = 1.0) -> Tensor | None:
        """As `step`, but with a norm that is not accepted the gradients are only dropped, and this returns None."""
        recipe = self._recipe
        for parameter, shard in self._shards.items():
            assert parameter.grad is not None
            shard.grad, parameter.grad = local(parameter.grad), None
            # FSDP took the mean over an expert's peers, and each of those served several data-parallel ranks.
            served = max(1, recipe.ep // recipe.tp) if parameter in self._routed else 1
            if served * loss_scale != 1:
                shard.grad /= served * loss_scale
        grad_norm = self._grad_norm()
        if accepted := accepts(grad_norm):
            self._update(grad_norm)
        for tensor in (*self._shards.values(), *self._pieces_of(self._parameters)):
            tensor.grad = None
        return grad_norm if accepted else None

    def _update(self, grad_norm: Tensor) -> None:
        if self._job.grad_clip is not None:
            nn.utils.clip_grads_with_norm_(list(self._shards.values()), self._job.grad_clip, grad_norm)
        for parameter, shard in self._shards.items():
            assert shard.grad is not None
            for piece, grad in zip(self._pieces[parameter], pieces(shard.grad, self._recipe), strict=True):
                piece.grad = grad
        for adamw in self._adamws:
            adamw.step()

    def _grad_norm(self) -> Tensor:
        grads_by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for parameter, shard in self._shards.items():
            assert shard.grad is not None
            grads_by_copies[self._copies(parameter)].append(shard.grad)
        # Summing over all ranks counts a replicated element once for each copy.
        norms = {copies: nn.utils.get_total_norm(grads).float() for copies, grads in grads_by_copies.items()}
        total = torch.stack([norm.square() / copies for copies, norm in norms.items()]).sum()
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
