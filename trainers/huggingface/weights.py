"""Give an empty model its weights, and show a model's weights to a memory watcher."""

from typing import Any

import torch
from torch import Tensor, nn

from ..weights import local_shard
from .replicas import Replica

WEIGHT_SCALE = 0.02


def materialize(model: nn.Module, device: torch.device) -> None:
    """Replace the model's weights with ones that keep a step finite. Ties are kept."""
    made: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, empty in module.named_parameters(recurse=False):
            if empty not in made:
                weight = torch.empty(empty.shape, dtype=empty.dtype, device=device)
                if weight.ndim > 1:
                    weight.normal_(std=WEIGHT_SCALE)
                else:
                    weight.fill_(0 if name.endswith("bias") else 1)
                made[empty] = nn.Parameter(weight, empty.requires_grad)
            module._parameters[name] = made[empty]


def show_weights(trainer: Any) -> None:
    """Have an operator return each weight, since a watcher counts only what operators return.

    It starts after the model is loaded, which on a GPU is the host's work and not the device's.
    """
    models = [trainer.model, getattr(trainer, "ref_model", None)]
    for model in filter(None, models):
        for weight in (*model.parameters(), *model.buffers()):
            local_shard(weight)
    if isinstance(trainer.model_wrapped, Replica):
        local_shard(trainer.model_wrapped.buckets)
