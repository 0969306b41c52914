"""The model's kind of norm."""

from typing import Any

import torch
from torch import Tensor, nn

from autotune.schema.model import Model


def make_norm(model: Model, width: int, *, present: bool = True) -> nn.Module:
    if not present:
        return nn.Identity()
    return (
        RMSNorm(width, model.norm_eps)
        if model.norm == "rmsnorm"
        else nn.LayerNorm(width, model.norm_eps)
    )


class RMSNorm(nn.RMSNorm):
    """Fused, it saves only its input for backward. Unfused, as in Hugging Face's models, also its result."""

    eps: float
    fused = True

    def forward(self, x: Tensor) -> Tensor:
        if not self.fused:
            wide = x.float()
            return self.weight * (wide * _inverse_rms(wide, self.eps)).to(x.dtype)
        if x.is_cpu and not torch.compiler.is_compiling():  # torch has a kernel for GPUs alone
            normed: Tensor = _FusedRMSNorm.apply(x, self.weight, self.eps)  # type: ignore[no-untyped-call]
            return normed
        return super().forward(x)


def _inverse_rms(wide: Tensor, eps: float) -> Tensor:
    return (wide.square().mean(-1, keepdim=True) + eps).rsqrt()


class _FusedRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        wide = x.float()
        inverse = _inverse_rms(wide, eps)
        ctx.save_for_backward(x, weight, inverse)
        return (wide * inverse * weight).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, inverse = ctx.saved_tensors
        along = grad * (x * inverse)
        grad_weight = (
            along.sum(tuple(range(x.ndim - 1))).to(weight.dtype)
            if ctx.needs_input_grad[1]
            else None
        )
        along = (along * weight).mean(-1, keepdim=True)
        return (
            torch.addcmul(grad * inverse * weight, x, along * inverse.square(), value=-1).to(
                x.dtype
            ),
            grad_weight,
            None,
        )
