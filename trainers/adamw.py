"""AdamW keeps its state in the weights' dtype, or in 8 bits through torchao."""

from typing import Any

import torch
from torch import Tensor

from autotune.schema.job import Job
from autotune.schema.recipe import CPU_PIECE_8_BIT, Recipe
from autotune.schema.strategies import ADAM_BETAS

# Values that share a scale. Torchao quantises a tensor's state only if it is made of whole blocks.
BLOCK_8_BIT = 256
WEIGHT_DECAY = 0.01  # torch's default


def adamw_for(job: Job, recipe: Recipe) -> tuple[type[torch.optim.Optimizer], dict[str, Any]]:
    """Return the recipe's AdamW class and the options to construct it with."""
    options: dict[str, Any] = {
        "lr": job.learning_rate,
        "eps": job.adam_eps,
        "betas": ADAM_BETAS,
        "weight_decay": WEIGHT_DECAY,
    }
    if not recipe.optimizer.endswith("8bit"):
        return torch.optim.AdamW, options | {"fused": True}
    from torchao.optim import AdamW8bit

    class EagerOnCpu(AdamW8bit):  # type: ignore[misc]
        """This is torchao's optimizer with compilation turned off on a CPU.

        Torchao compiles its step for each shape, which takes a CPU half a minute and needs a C++
        compiler.
        """

        def step(self, closure: None = None) -> None:
            on_cpu = all(weight.is_cpu for group in self.param_groups for weight in group["params"])
            with torch.compiler.set_stance("force_eager" if on_cpu else "default"):
                super().step(closure)

    return EagerOnCpu, options | {"lr": torch.tensor(job.learning_rate), "block_size": BLOCK_8_BIT}


def split_for_step(tensor: Tensor, recipe: Recipe) -> list[Tensor]:
    """Return the views of a shard, or of its gradient, that AdamW steps one by one.

    The 8-bit optimizer needs whole blocks. On a CPU it also needs small pieces, because the scratch
    memory of an eager step is many times the size of its input.
    """
    if not recipe.optimizer.endswith("8bit") or not tensor.numel():
        return [tensor]
    in_whole_blocks = tensor.numel() - tensor.numel() % BLOCK_8_BIT
    blocks, rest = tensor.reshape(-1).tensor_split([in_whole_blocks])
    pieces = blocks.split(CPU_PIECE_8_BIT) if tensor.is_cpu else [blocks]
    return [piece for piece in (*pieces, rest) if piece.numel()]


class SingleTensorAdamW:
    """This AdamW steps one tensor by itself, and keeps no reference to it or to its gradient."""

    def __init__(self, job: Job, recipe: Recipe) -> None:
        self._job = job
        self._recipe = recipe
        self._adamw: torch.optim.Optimizer | None = None

    def __call__(self, weight: Tensor, grad: Tensor) -> None:
        """Update `weight` in place."""
        weight_pieces = split_for_step(weight, self._recipe)
        grad_pieces = split_for_step(grad, self._recipe)
        if self._adamw is None:
            adamw_class, options = adamw_for(self._job, self._recipe)
            self._adamw = adamw_class([weight.new_empty(0) for _ in weight_pieces], **options)
        # The optimizer owns empty placeholders, which point at the real tensors only for the step.
        handles = self._adamw.param_groups[0]["params"]
        for handle, piece, grad_piece in zip(handles, weight_pieces, grad_pieces, strict=True):
            handle.data = piece
            handle.grad = grad_piece
        self._adamw.step()
        for handle in handles:
            handle.grad = None
            handle.data = weight.new_empty(0)
