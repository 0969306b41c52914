"""A plug-in's own optimizer steps gradients, or calls for losses in a step without backward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from autotune.schema.errors import BadInput
from autotune.schema.run import Run

from ..model import Decoder
from ..offload.host import Host
from ..offload.optimizer import CLIP_EPS
from ..weights import initial_values, local_shard, materialize


def _own_optimizer(decoder: Decoder, run: Run) -> Any:
    name = run.recipe.technique
    return None if name is None else run.problem.plugin(name).technique.optimizer(decoder, run)


class GradientOptimizer:
    """This clips the gradients as usual, and has the plug-in's optimizer step them."""

    def __init__(self, optimizer: torch.optim.Optimizer, decoder: Decoder, run: Run) -> None:
        self._optimizer = optimizer
        self._parameters = list(decoder.parameters())
        self._grad_clip = run.problem.job.grad_clip

    @torch.no_grad()
    def step_if(self, accepts: Callable[[Tensor], bool], loss_scale: float = 1.0) -> Tensor | None:
        """Clip, update and drop the gradients, and return their norm before clipping.

        If `accepts` refuses that norm, only drop them, and return None.
        """
        grads = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        squared_norm = torch.stack([_own_squared_norm(grad) for grad in grads]).sum()
        dist.all_reduce(squared_norm)
        grad_norm = squared_norm.sqrt() / loss_scale
        accepted = accepts(grad_norm)
        if accepted:
            clipping = ((self._grad_clip or torch.inf) / (grad_norm + CLIP_EPS)).clamp(max=1)
            for grad in grads:
                local_shard(grad).mul_(clipping / loss_scale)
            self._optimizer.step()
        for parameter in self._parameters:
            parameter.grad = None
        return grad_norm if accepted else None


def _own_squared_norm(grad: Tensor) -> Tensor:
    """Return this rank's term of a gradient's squared norm. Replicas share theirs out."""
    copies = dist.get_world_size()
    if isinstance(grad, DTensor):
        for size, placement in zip(grad.device_mesh.shape, grad.placements, strict=True):
            if not placement.is_replicate():
                copies //= size
    norm: Tensor = torch.linalg.vector_norm(local_shard(grad), dtype=torch.float32)
    return norm.square() / copies


def gradient_optimizer(decoder: Decoder, run: Run) -> GradientOptimizer | None:
    """Return the technique's optimizer for a decoder that has its weights, if it gives one."""
    optimizer = _own_optimizer(decoder, run)
    return None if optimizer is None else GradientOptimizer(optimizer, decoder, run)


class ForwardOnlyOptimizer:
    """This gives a meta decoder its weights, and steps them with the plug-in's optimizer."""

    def __init__(self, decoder: Decoder, run: Run, host: Host, device: torch.device) -> None:
        if run.problem.technique_cost(run.recipe.technique).resident_layers is None:
            materialize(decoder, device, run.problem.job.seed)
        else:
            _materialize_layers_on_host(decoder, host, device, run.problem.job.seed)
        self._optimizer = _own_optimizer(decoder, run)
        self._name = run.recipe.technique

    @torch.no_grad()
    def step(self, own_loss: Callable[[], Tensor]) -> Tensor:
        """Train one step, and return the mean of the job's losses that the optimizer called for."""
        losses = []

        def closure() -> Tensor:
            # Every rank gets the same loss, so replicas stay equal with no other traffic.
            loss = own_loss() / dist.get_world_size()
            dist.all_reduce(loss)
            losses.append(loss.clone())
            return loss

        if self._optimizer is not None:
            self._optimizer.step(closure)
        if not losses:
            raise BadInput(
                f"recipe.technique={self._name} says has_backward=False, so its `optimizer` must "
                "return an object whose step(closure) calls the closure for the loss."
            )
        return torch.stack(losses).mean()


def _materialize_layers_on_host(
    decoder: Decoder, host: Host, device: torch.device, seed: int
) -> None:
    """Put the layers' weights in the host's pinned memory, and all others on the device."""
    in_layers = set(decoder.layers.parameters())
    for parameter, draw in initial_values(decoder, device, seed):
        if not parameter.is_meta:  # a tied embedding comes twice
            continue
        if parameter in in_layers:
            home = host.locked(parameter.numel(), parameter.dtype).view(parameter.shape)
        else:
            home = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
        home.copy_(draw())
        torch.utils.swap_tensors(parameter, nn.Parameter(home, parameter.requires_grad))
