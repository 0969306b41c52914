"""Gradient clipping and the optimizer's step work on each rank's own shards."""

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

from .adamw import SingleTensorAdamW, adamw_for, split_for_step
from .blocks.experts import Experts
from .blocks.router import Router
from .galore import GaLore
from .matrix_owners import Piece, ReplicatedOwners, ShardedOwners, TensorUpdate, pieces_by_rank
from .model import Decoder
from .muon import Muon
from .weights import local_shard, on_gradient


class DeviceOptimizer:
    """This optimizer clips the gradients and updates the weights on the device, in any layout.

    AdamW is elementwise, so it can step plain local tensors. That lets one fused kernel serve every
    layout: torch refuses a mix of DTensors and tensors, and DTensors on different meshes, which
    tensor parallelism leaves behind.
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
        """Take charge of those of the parameters that are trained.

        `experts` gives the routed experts' parameters and their own data-parallel mesh. `tied` is
        an embedding that another stage holds too. `matrices` are the parameters for GaLore or Muon,
        each with the number of matrices that it stacks.
        """
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        self._job = job
        self._recipe = recipe
        self._tied = tied
        self._matrices = matrices or {}
        self._squared_norms: list[Tensor] = []  # of this step's gradients

        self._routed = set(experts[0] if experts else ())
        dense = [parameter for parameter in self._parameters if parameter not in self._routed]
        routed = [parameter for parameter in self._parameters if parameter in self._routed]
        self._groups = [(dense, dp_mesh)]  # parameters, and the ranks that hold the same ones
        if experts and routed:
            self._groups.append((routed, experts[1]))

        # These parameters are stepped one by one, and all others by one fused AdamW.
        self._own_updates = _matrix_updates(self._matrices, job, recipe)
        if recipe.optimizer_in_backward:
            for parameter in self._parameters:
                self._own_updates.setdefault(parameter, SingleTensorAdamW(job, recipe))
                on_gradient(parameter, self._step_in_backward)

    @torch.no_grad()
    def step_if(self, accepts: Callable[[Tensor], bool], loss_scale: float = 1.0) -> Tensor | None:
        """Clip, update and drop the gradients, and return their norm before clipping.

        If `accepts` refuses that norm, only drop them, and return None.
        """
        if self._recipe.optimizer_in_backward:
            return self._grad_norm()
        grads_by_copies: dict[int, list[Tensor]] = defaultdict(list)
        for parameter, shard in self._shards.items():
            shard.grad = self._take_gradient(parameter, loss_scale)
            grads_by_copies[self._copies(parameter)].append(shard.grad)
        for copies, grads in grads_by_copies.items():
            self._measure(grads, copies)
        grad_norm = self._grad_norm()
        accepted = accepts(grad_norm)
        if accepted:
            self._update(grad_norm)
        for tensor in (*self._shards.values(), *self._pieces_of(self._parameters)):
            tensor.grad = None
        return grad_norm if accepted else None

    @cached_property
    def _shards(self) -> dict[nn.Parameter, Tensor]:
        # They are taken at the first step, because FSDP may move a shard until its first forward.
        return {parameter: local_shard(parameter) for parameter in self._parameters}

    @cached_property
    def _pieces(self) -> dict[nn.Parameter, list[Tensor]]:
        """Return the views that the fused AdamW steps, for each parameter that it has."""
        return {
            parameter: split_for_step(shard, self._recipe)
            for parameter, shard in self._shards.items()
            if parameter not in self._own_updates
        }

    @cached_property
    def _adamws(self) -> list[torch.optim.Optimizer]:
        """Return one AdamW, or under ZeRO-1 a sharded one for each group of parameters."""
        adamw_class, options = adamw_for(self._job, self._recipe)
        if self._recipe.zero != 1:
            return [adamw_class(self._pieces_of(self._parameters), **options)]
        adamws: list[torch.optim.Optimizer] = []
        for parameters, mesh in self._groups:
            pieces = self._pieces_of(parameters)
            if pieces:
                group = mesh.get_group()
                adamws.append(ZeroRedundancyOptimizer(pieces, adamw_class, group, **options))
        return adamws

    def _pieces_of(self, parameters: Iterable[nn.Parameter]) -> list[Tensor]:
        return [piece for parameter in parameters for piece in self._pieces.get(parameter, ())]

    @torch.no_grad()
    def _step_in_backward(self, parameter: nn.Parameter) -> None:
        """Update one parameter as soon as its gradient is ready, which under FSDP means reduced."""
        grad = self._take_gradient(parameter)
        self._measure([grad], self._copies(parameter))
        self._own_updates[parameter](local_shard(parameter), grad)

    def _take_gradient(self, parameter: nn.Parameter, loss_scale: float = 1.0) -> Tensor:
        """Remove a parameter's gradient, and return this rank's shard of it, unscaled."""
        assert parameter.grad is not None
        grad = local_shard(parameter.grad)
        parameter.grad = None
        divisor = loss_scale
        if parameter in self._routed:
            # FSDP took the mean over an expert's peers, and each of those served several
            # data-parallel ranks.
            divisor *= max(1, self._recipe.ep // self._recipe.tp)
        return grad if divisor == 1 else grad.div_(divisor)

    def _update(self, grad_norm: Tensor) -> None:
        if self._job.grad_clip is not None:
            shards = list(self._shards.values())
            nn.utils.clip_grads_with_norm_(shards, self._job.grad_clip, grad_norm)
        for parameter, pieces in self._pieces.items():
            grad = self._shards[parameter].grad
            assert grad is not None
            for piece, grad_piece in zip(pieces, split_for_step(grad, self._recipe), strict=True):
                piece.grad = grad_piece
        for adamw in self._adamws:
            adamw.step()
        if self._recipe.zero == 1 or self._recipe.balanced_muon:
            for owners in self._matrix_owners:
                owners.step(self._shards)
            return
        for matrix, update in self._own_updates.items():
            shard = self._shards[matrix]
            assert shard.grad is not None
            update(shard, shard.grad)

    @cached_property
    def _matrix_owners(self) -> list[ReplicatedOwners | ShardedOwners]:
        """Deal GaLore's or Muon's matrices out, within each group of parameters."""
        balanced, sharded = self._recipe.balanced_muon, self._recipe.zero >= 2
        found: list[ReplicatedOwners | ShardedOwners] = []
        for parameters, mesh in self._groups:
            matrices = {
                parameter: self._matrices[parameter]
                for parameter in parameters
                if parameter in self._own_updates
            }
            if not matrices:
                continue
            group = mesh.get_group(mesh.ndim - 1)  # under HSDP, the ranks that share one copy
            owned = pieces_by_rank(matrices, group.size(), balanced=balanced, sharded=sharded)
            if sharded:
                muons = {
                    matrix: Muon(self._job, matrix, count) for matrix, count in matrices.items()
                }
                found.append(ShardedOwners(owned, group, muons))
            else:
                found.append(ReplicatedOwners(owned, group, self._update_of))
        return found

    def _update_of(self, piece: Piece) -> TensorUpdate:
        """Return the optimizer of a piece of a replicated parameter."""
        if not self._recipe.balanced_muon:
            return self._own_updates[piece.parameter]
        return Muon(self._job, self._shards[piece.parameter][piece.rows], piece.stacked)

    def _measure(self, grads: list[Tensor], copies: int) -> None:
        """Add the gradients to this step's norm."""
        # Summing over all ranks counts a replicated element once for each copy.
        self._squared_norms.append(nn.utils.get_total_norm(grads).float().square() / copies)

    def _grad_norm(self) -> Tensor:
        """Return the norm of all ranks' measured gradients, and start the next step's."""
        total = torch.stack(self._squared_norms).sum()
        self._squared_norms = []
        dist.all_reduce(total)
        return total.sqrt()

    def _copies(self, parameter: Tensor) -> int:
        """Return how many ranks hold each element of the parameter."""
        recipe = self._recipe
        ranks = dist.get_world_size() // recipe.pp
        if parameter is self._tied:
            ranks *= 2
        if parameter in self._routed:
            ranks //= max(recipe.tp, recipe.ep)
        if not isinstance(parameter, DTensor):
            return ranks
        sizes = zip(parameter.device_mesh.shape, parameter.placements, strict=True)
        return ranks // math.prod(size for size, placement in sizes if not placement.is_replicate())


def _matrix_updates(
    matrices: Mapping[nn.Parameter, int], job: Job, recipe: Recipe
) -> dict[nn.Parameter, TensorUpdate]:
    """Return a Muon or a GaLore for each matrix, or nothing if the recipe uses neither."""
    if recipe.optimizer not in MATRIX_OPTIMIZERS:
        return {}
    if recipe.optimizer == "muon":
        return {matrix: Muon(job, matrix, stacked) for matrix, stacked in matrices.items()}
    return {
        matrix: GaLore(job, recipe, stacked, phase=index / len(matrices))
        for index, (matrix, stacked) in enumerate(matrices.items())
    }


def hidden_matrices(decoder: Decoder) -> dict[nn.Parameter, int]:
    """Return the layers' matrices, except the routers', each with the number that it stacks."""
    routers = [router.linear for router in decoder.modules_of(Router)]
    found: dict[nn.Parameter, int] = {}
    for module in decoder.layers.modules():
        if isinstance(module, nn.Linear) and module not in routers:
            found[module.get_parameter("weight")] = 1
        if isinstance(module, Experts):
            for weight in (module.gate, module.up, module.down):
                if weight is not None:
                    found[weight] = len(module.shard.experts)
    return found
