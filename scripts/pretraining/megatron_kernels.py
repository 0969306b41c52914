"""Stand-ins for the GPU kernels that Megatron takes from Apex and Transformer Engine.

Each allocates and saves what the real one does, and computes nothing.
"""

import sys
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

SOFTMAX_EXTENSIONS = ("scaled_upper_triang_masked_softmax_cuda", "scaled_masked_softmax_cuda")
# A Triton kernel is launched as kernel[grid](...).
_IDLE_KERNEL = type("Kernel", (), {"__getitem__": lambda *_: lambda *_, **__: None})()


def install_extensions() -> None:
    """Provide Apex's compiled modules. Megatron looks for them as it is imported."""
    for name in SOFTMAX_EXTENSIONS:
        sys.modules[name] = SimpleNamespace(
            forward=lambda scores, *_: torch.empty_like(scores),
            backward=lambda gradient, *_: gradient,  # it works in place
            get_batch_per_block=lambda *_: 4,
        )
    # Triton itself is a mock, which would keep every tensor that a kernel is given.
    triton = sys.modules["triton"]
    triton.jit = lambda function=None, **_: _IDLE_KERNEL if function else triton.jit
    triton.autotune = triton.heuristics = lambda *_, **__: triton.jit
    triton.next_power_of_2 = lambda count: 1 << (count - 1).bit_length()
    triton.cdiv = lambda count, size: -(-count // size)
    sys.modules["fused_weight_gradient_mlp_cuda"] = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda *_: None, wgrad_gemm_accum_fp16=lambda *_: None
    )


class FlashAttention(nn.Module):
    """Causal attention on tensors of [sequence, batch, heads, head size]."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        """Return the output, with its heads joined."""
        # Transformer Engine copies views of the projection's result, unless all three are such.
        storages = {id(tensor.untyped_storage()) for tensor in (query, key, value)}
        if len(storages) > 1:
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        return _FlashKernel.apply(query, key, value)


class _FlashKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length, batch, heads, _ = query.shape
        output = query.new_empty(length, batch, heads * value.shape[-1])
        log_sum_exp = query.new_empty(batch, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.new_empty(tensor.shape) for tensor in ctx.saved_tensors[:3])


def gradient_norm(*_: Any) -> tuple[Tensor, None]:
    """Return the norm of many tensors. Megatron's own fallback would read each one's values."""
    return torch.ones(1, device="cuda"), None


def fused_norm(_: type, config: Any, hidden_size: int, eps: float = 1e-5, **__: Any) -> nn.Module:
    """Return torch's fused norm. Megatron's own wrapper of it refuses sequence parallelism."""
    kind = nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm
    norm = kind(hidden_size, eps=eps, device="cuda", dtype=config.params_dtype)
    # Like Transformer Engine's, it saves a copy of a view, and not all that the view was cut from.
    norm.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return norm
