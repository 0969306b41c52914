"""Stand-ins for the GPU kernels that Megatron takes from Apex and Transformer Engine.

Each allocates and saves what the real one does, and computes nothing.
"""

import sys
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..attach.patching import wrap
from ..fake_gpu.driver import nothing

SOFTMAX_EXTENSIONS = ("scaled_upper_triang_masked_softmax_cuda", "scaled_masked_softmax_cuda")
# Releases keep the extension behind `CheckpointWithoutOutput` in one of these.
STORAGE_SHARING_MODULES = (
    "megatron.core.activation_policy.recompute.checkpointing",
    "megatron.core.tensor_parallel.random",
)
# Backward sends and receives the keys and values, and their gradients too.
RING_BUFFERS = 4


def install_extensions() -> None:
    """Provide Apex's compiled modules. Megatron looks for them as it is imported."""
    for name in SOFTMAX_EXTENSIONS:
        sys.modules[name] = SimpleNamespace(
            forward=lambda scores, *_: torch.empty_like(scores),
            backward=lambda gradient, *_: gradient,  # it works in place
            get_batch_per_block=lambda *_: 4,
        )
    sys.modules["fused_weight_gradient_mlp_cuda"] = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda *_: None, wgrad_gemm_accum_fp16=lambda *_: None
    )


def install_layers(*, has_engine: bool, has_flash: bool, keeps_placeholders: bool) -> None:
    """Put the stand-ins in Megatron's local layers."""
    from megatron.core.models.backends import LocalSpecProvider
    from megatron.core.optimizer import clip_grads
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer import multi_latent_attention, multi_token_prediction
    from megatron.core.transformer.torch_norm import WrappedTorchNorm
    from megatron.core.transformer.transformer_layer import TransformerLayer

    # It would compile C++ that points a discarded output at its recomputed copy. The copy is
    # counted already, and lives as long.
    for name in sys.modules.keys() & STORAGE_SHARING_MODULES:
        vars(sys.modules[name])["_share_storage_ext"] = SimpleNamespace(share_storage=nothing)
    if has_engine:
        wrap(TransformerLayer, "__init__", _with_engines_norms)
    if has_flash:
        LocalSpecProvider.core_attention = lambda _: FlashAttention
    if keeps_placeholders:
        layers.HAVE_TE = True
        layers.get_dummy_wgrad = lambda shape, dtype, zero=False: _kept(
            tuple(shape), dtype
        ).detach()
    WrappedTorchNorm.__new__ = _fused_norm
    clip_grads.l2_norm_impl = _gradient_norm
    # These ask whether something is of one of Transformer Engine's classes.
    multi_latent_attention.QuantizedTensor = ()
    multi_token_prediction.is_inference_column_parallel_linear = lambda _: False


def _with_engines_norms(init: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    """Build a layer that recomputes no norm which Transformer Engine would fuse with a matmul."""
    init(layer, *args, **kwargs)
    if not layer.config.multi_latent_attention:
        layer.recompute_input_layernorm = False
    if not layer.is_moe_layer:
        layer.recompute_pre_mlp_layernorm = False


@cache
def _kept(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return what a matmul hands to autograd once it has added its gradient to the flat buffer."""
    return torch.empty(shape, dtype=dtype, device="cuda")


class FlashAttention(nn.Module):
    """Causal attention on tensors of [sequence, batch, heads, head size]."""

    def __init__(self, config: Any, *_: Any, **__: Any) -> None:
        super().__init__()
        self._ring_size = config.context_parallel_size

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
        """Return the output, with its heads joined."""
        # Transformer Engine copies views of the projection's result, unless all three are such.
        storages = {id(tensor.untyped_storage()) for tensor in (query, key, value)}
        if len(storages) > 1:
            query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        return _FlashKernel.apply(query, key, value, self._ring_size)


class _FlashKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, ring_size: int) -> Tensor:
        length, batch, heads, _ = query.shape
        output = query.new_empty(length, batch, heads * value.shape[-1])
        log_sum_exp = query.new_empty(batch, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        ctx.ring_size = ring_size
        return output

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors[:3]
        in_ring = [_like(tensor) for tensor in inputs[1:] * RING_BUFFERS if ctx.ring_size > 1]
        gradients = [_like(tensor) for tensor in inputs]
        del in_ring
        return (*gradients, None)


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _gradient_norm(*_: Any) -> tuple[Tensor, None]:
    """Return the norm of many tensors. Megatron's own fallback would read each one's values."""
    return torch.ones(1, device="cuda"), None


def _fused_norm(_: type, config: Any, hidden_size: int, eps: float = 1e-5, **__: Any) -> nn.Module:
    """Return torch's fused norm. Megatron's own wrapper of it refuses sequence parallelism."""
    kind = nn.RMSNorm if config.normalization == "RMSNorm" else nn.LayerNorm
    norm = kind(hidden_size, eps=eps, device="cuda", dtype=config.params_dtype)
    # Like Transformer Engine's, it saves a copy of a view, and not all that the view was cut from.
    norm.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
    return norm
