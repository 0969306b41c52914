"""AdamW with its state in the weights' dtype, or in 8 bits."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from autotune.schema.job import Job
from autotune.schema.recipe import CPU_PIECE_8_BIT, Recipe
from autotune.schema.strategies import ADAM_BETAS

BLOCK_8_BIT = 256  # values to a scale. Torchao leaves a tensor's state unquantised unless it is made of whole blocks
WEIGHT_DECAY = 0.01  # torch's default


def adamw_for(job: Job, recipe: Recipe) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """The class and its options."""
    options: dict[str, Any] = {"lr": job.learning_rate, "eps": job.adam_eps, "betas": ADAM_BETAS}
    options["weight_decay"] = WEIGHT_DECAY
    if not recipe.optimizer.endswith("8bit"):
        return torch.optim.AdamW, options | {"fused": True}
    from torchao.optim import AdamW8bit

    class EagerOnCpu(AdamW8bit):  # type: ignore[misc]
        """Torchao compiles its step for each shape, which takes a CPU half a minute and a C++ compiler."""

        def step(self, closure: None = None) -> None:
            on_cpu = all(each.is_cpu for group in self.param_groups for each in group["params"])
            with torch.compiler.set_stance("force_eager" if on_cpu else "default"):
                super().step(closure)

    return EagerOnCpu, options | {"lr": torch.tensor(job.learning_rate), "block_size": BLOCK_8_BIT}


def pieces(tensor: Tensor, recipe: Recipe) -> Iterable[Tensor]:
    """The views of a shard, or of its gradient, that are stepped. An eager step's scratch is many times a piece."""
    if not recipe.optimizer.endswith("8bit") or not tensor.numel():
        return [tensor]
    blocks, rest = tensor.reshape(-1).tensor_split([tensor.numel() - tensor.numel() % BLOCK_8_BIT])
    parts = blocks.split(CPU_PIECE_8_BIT) if tensor.is_cpu else [blocks]
    return [part for part in (*parts, rest) if part.numel()]


class AdamWOfOne:
    """For one tensor, stepped by itself. It holds on to neither the tensor nor its gradient."""

    def __init__(self, job: Job, recipe: Recipe) -> None:
        self._job, self._recipe = job, recipe
        self._adamw: torch.optim.Optimizer | None = None

    def __call__(self, weight: Tensor, grad: Tensor) -> None:
        pairs = list(zip(pieces(weight, self._recipe), pieces(grad, self._recipe), strict=True))
        if self._adamw is None:
            adamw, options = adamw_for(self._job, self._recipe)
            self._adamw = adamw([weight.new_empty(0) for _ in pairs], **options)
        handles = self._adamw.param_groups[0]["params"]
        for handle, pair in zip(handles, pairs, strict=True):
            handle.data, handle.grad = pair
        self._adamw.step()
        for handle in handles:
            handle.grad, handle.data = None, weight.new_empty(0)
