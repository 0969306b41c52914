"""Gradient clipping and the optimizer, on each rank's own shards."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor

from autotune.schema.job import Job
from autotune.schema.recipe import MATRIX_OPTIMIZERS, Recipe

from .adamw import AdamWOfOne, adamw_for, pieces
from .blocks.experts import Experts
from .blocks.router import Router
from .galore import GaLore
from .model import Decoder
from .muon import Muon
from .weights import local, on_gradient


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
        matrices: Mapping[nn.Parameter, int] | None = None,
    ) -> None:
        """`experts` are those of the parameters that have peers of their own, and `tied` is on another stage too.

        `matrices` are for GaLore or Muon, each with the number that it stacks.
        """
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._job, self._recipe, self._tied = job, recipe, tied
        self._routed = set(experts[0] if experts else ())
        dense = [parameter for parameter in self._parameters if parameter not in self._routed]
        routed = [parameter for parameter in self._parameters if parameter in self._routed]
        self._families = [(dense, dp_mesh), *([(routed, experts[1])] if experts and routed else [])]
        self._squared_norms: list[Tensor] = []  # of this step's gradients, each over its copies

        self._alone: dict[nn.Parameter, Callable[[Tensor, Tensor], None]] = {}
        stacks = matrices if matrices and recipe.optimizer in MATRIX_OPTIMIZERS else {}
        for index, (parameter, stacked) in enumerate(stacks.items()):
            self._alone[parameter] = (
                Muon(job, parameter, stacked)
                if recipe.optimizer == "muon"
                else GaLore(job, recipe, stacked, phase=index / len(stacks))
            )
        for parameter in self._parameters if recipe.optimizer_in_backward else ():
            self._alone.setdefault(parameter, AdamWOfOne(job, recipe))
            on_gradient(parameter, self._step_in_backward)

    @cached_property
    def _shards(self) -> dict[nn.Parameter, Tensor]:
        # Taken at the first step, because FSDP may move a shard until its first forward.
        return {parameter: local(parameter) for parameter in self._parameters}

    @cached_property
    def _pieces(self) -> dict[nn.Parameter, list[Tensor]]:
        """Of those that AdamW steps together."""
        shards = self._shards.items()
        return {
            each: list(pieces(shard, self._recipe))
            for each, shard in shards
            if each not in self._alone
        }

    @cached_property
    def _adamws(self) -> list[torch.optim.Optimizer]:
        adamw, options = adamw_for(self._job, self._recipe)
        if self._recipe.zero != 1:
            return [adamw(self._pieces_of(self._parameters), **options)]
        return [
            ZeroRedundancyOptimizer(its_pieces, adamw, mesh.get_group(), **options)
            for family, mesh in self._families
            if (its_pieces := self._pieces_of(family))
        ]

    def _pieces_of(self, parameters: Iterable[nn.Parameter]) -> list[Tensor]:
        return [piece for parameter in parameters for piece in self._pieces.get(parameter, ())]

    def step(self) -> Tensor:
        """Clip, update and drop the gradients. Returns their norm before clipping."""
        grad_norm = self.step_if(lambda _: True)
        assert grad_norm is not None
        return grad_norm

    @torch.no_grad()
    def step_if(self, accepts: Callable[[Tensor], bool], loss_scale: float = 1.0) -> Tensor | None:
        """As `step`, but with a norm that is not accepted the gradients are only dropped, and this returns None."""
        if self._recipe.optimizer_in_backward:
            return self._grad_norm()
        grads_by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for parameter, shard in self._shards.items():
            shard.grad = self._taken_gradient(parameter, loss_scale)
            grads_by_copies[self._copies(parameter)].append(shard.grad)
        for copies, grads in grads_by_copies.items():
            self._measure(grads, copies)
        grad_norm = self._grad_norm()
        if accepted := accepts(grad_norm):
            self._update(grad_norm)
        for tensor in (*self._shards.values(), *self._pieces_of(self._parameters)):
            tensor.grad = None
        return grad_norm if accepted else None

    @torch.no_grad()
    def _step_in_backward(self, parameter: nn.Parameter) -> None:
        """Under FSDP, once the gradient has been reduced."""
        grad = self._taken_gradient(parameter)
        self._measure([grad], self._copies(parameter))
        self._alone[parameter](local(parameter), grad)

    def _taken_gradient(self, parameter: nn.Parameter, loss_scale: float = 1.0) -> Tensor:
        assert parameter.grad is not None
        grad, parameter.grad = local(parameter.grad), None
        # FSDP took the mean over an expert's peers, and each of those served several data-parallel ranks.
        served = max(1, self._recipe.ep // self._recipe.tp) if parameter in self._routed else 1
        return grad if served * loss_scale == 1 else grad.div_(served * loss_scale)

    def _update(self, grad_norm: Tensor) -> None:
        if self._job.grad_clip is not None:
            nn.utils.clip_grads_with_norm_(
                list(self._shards.values()), self._job.grad_clip, grad_norm
            )
        for parameter, its_pieces in self._pieces.items():
            grad = self._shards[parameter].grad
            assert grad is not None
            for piece, its_grad in zip(its_pieces, pieces(grad, self._recipe), strict=True):
                piece.grad = its_grad
        for adamw in self._adamws:
            adamw.step()
        for family, mesh in self._families:
            self._step_matrices([each for each in family if each in self._alone], mesh)

    def _step_matrices(self, parameters: list[nn.Parameter], mesh: DeviceMesh) -> None:
        """ZeRO-1 gives each whole matrix to one rank, the largest first and always to the rank that has least."""
        dealt = self._recipe.zero == 1
        loads, owners = [0] * (mesh.size() if dealt else 1), {}
        for parameter in sorted(parameters, key=lambda each: -each.numel()):
            owners[parameter] = owner = loads.index(min(loads))
            loads[owner] += parameter.numel()
            shard = self._shards[parameter]
            assert shard.grad is not None
            if not dealt or owner == mesh.get_local_rank():
                self._alone[parameter](shard, shard.grad)
        for parameter, owner in owners.items() if dealt else ():
            dist.broadcast(self._shards[parameter], group=mesh.get_group(), group_src=owner)

    def _measure(self, grads: list[Tensor], copies: int) -> None:
        # Summing over all ranks counts a replicated element once for each copy.
        self._squared_norms.append(nn.utils.get_total_norm(grads).float().square() / copies)

    def _grad_norm(self) -> Tensor:
        total, self._squared_norms = torch.stack(self._squared_norms).sum(), []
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


def hidden_matrices(decoder: Decoder) -> dict[nn.Parameter, int]:
    """Those of the layers, but for the routers', each with the number of matrices that it stacks."""
    routers = [router.linear for router in decoder.each(Router)]
    found: dict[nn.Parameter, int] = {}
    for module in decoder.layers.modules():
        if isinstance(module, nn.Linear) and module not in routers:
            found[module.get_parameter("weight")] = 1
        if isinstance(module, Experts):
            stacks = (module.gate, module.up, module.down)
            found |= {each: len(module.holding.experts) for each in stacks if each is not None}
    return found
