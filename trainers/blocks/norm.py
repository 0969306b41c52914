"""A model normalises with LayerNorm or with RMSNorm, and RMSNorm may be fused or not."""

from typing import Any

import torch
from torch import Tensor, nn

from autotune.schema.model import Model


def make_norm(model: Model, width: int, *, present: bool = True) -> nn.Module:
    """Return the model's kind of norm, or the identity where the model has none."""
    if not present:
        return nn.Identity()
    if model.norm == "rmsnorm":
        return RMSNorm(width, model.norm_eps)
    return nn.LayerNorm(width, model.norm_eps)


class RMSNorm(nn.RMSNorm):
    """This RMSNorm can run fused or unfused on any device.

    Fused, it saves only its input for backward. Unfused, as in Hugging Face's models, it also saves
    its result.
    """

    eps: float
    fused = True

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` over its root mean square, times the weight."""
        if not self.fused:
            x_fp32 = x.float()
            return self.weight * (x_fp32 * _inverse_rms(x_fp32, self.eps)).to(x.dtype)
        if x.is_cpu and not torch.compiler.is_compiling():  # torch has a kernel for GPUs alone
            normed: Tensor = _FusedRMSNorm.apply(x, self.weight, self.eps)  # type: ignore[no-untyped-call]
            return normed
        return super().forward(x)


def _inverse_rms(x_fp32: Tensor, eps: float) -> Tensor:
    return (x_fp32.square().mean(-1, keepdim=True) + eps).rsqrt()


class _FusedRMSNorm(torch.autograd.Function):
    """This saves for backward on a CPU just what the fused kernel saves on a GPU."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x_fp32 = x.float()
        inverse = _inverse_rms(x_fp32, eps)
        ctx.save_for_backward(x, weight, inverse)
        return (x_fp32 * inverse * weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        along_x = grad * (x * inverse)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            grad_weight = along_x.sum(tuple(range(x.ndim - 1))).to(weight.dtype)
        # Scaling x leaves the output as it is, so the gradient's component along x is taken out.
        along_x = (along_x * weight).mean(-1, keepdim=True)
        grad_x = torch.addcmul(grad * inverse * weight, x, along_x * inverse.square(), value=-1)
        return grad_x.to(x.dtype), grad_weight, None
