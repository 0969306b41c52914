"""A plug-in changes the matmuls of some linear layers, or the model in any other way."""

from typing import Any

import torch
from torch import Tensor, nn

from autotune.schema.errors import BadInput
from autotune.schema.run import Run
from autotune.schema.technique import Technique

from ..model import Decoder, Layer, matrix_name
from ..subclassing import change_class


def apply_technique(decoder: Decoder, run: Run) -> None:
    """Apply `recipe.technique` to the decoder."""
    name = run.recipe.technique
    if name is None:
        return
    technique, description = run.problem.plugin(name).technique, run.problem.technique(name)
    changed = set(filter(description.changes, decoder.model.stack.matrices))
    for layer in decoder.modules_of(Layer):
        for path, module in layer.named_modules():
            if isinstance(module, nn.Linear) and matrix_name(path) in changed:
                change_class(module, TechniqueLinear).technique = technique
    # New parameters take no memory yet, and get the dtype of the others.
    dtype = next(decoder.parameters()).dtype
    with torch.device("meta"):
        technique.change_model(decoder, run)
    decoder.to(dtype)
    if buffers := [path for path, _ in decoder.named_buffers()]:
        raise BadInput(
            f"recipe.technique={name} adds the buffer {buffers[0]} in change_model(), whose values "
            "would be lost on the meta device. Make that tensor in the module's forward()."
        )


def technique_matmul(technique: Technique, x_Ti: Tensor, weight_oi: Tensor) -> Tensor:
    """Return the technique's product, whose backward is its own `gradients` if it has them."""
    out_To: Tensor
    if type(technique).gradients is Technique.gradients:
        out_To = technique.matmul(x_Ti, weight_oi)
    else:
        out_To = _WithOwnGradients.apply(x_Ti, weight_oi, technique)  # type: ignore[no-untyped-call]
    return out_To


class TechniqueLinear(nn.Linear):
    """This linear layer multiplies as a plug-in's technique says."""

    technique: Technique

    def forward(self, x: Tensor) -> Tensor:
        """Return the technique's product, plus any bias."""
        out_To = technique_matmul(self.technique, x.flatten(0, -2), self.weight)
        out: Tensor = out_To.unflatten(0, x.shape[:-1])
        return out if self.bias is None else out + self.bias


class _WithOwnGradients(torch.autograd.Function):
    """This node lets a plug-in write a backward pass without a class that needs torch imported."""

    @staticmethod
    def forward(ctx: Any, x_Ti: Tensor, weight_oi: Tensor, technique: Technique) -> Any:
        ctx.save_for_backward(*technique.saved_for_backward(x_Ti, weight_oi))
        ctx.technique = technique
        return technique.matmul(x_Ti, weight_oi)

    @staticmethod
    def backward(ctx: Any, grad_To: Tensor) -> tuple[Tensor, Tensor, None]:
        grad_Ti, grad_oi = ctx.technique.gradients(grad_To, *ctx.saved_tensors)
        return grad_Ti, grad_oi, None
