"""Core attention is the part between the projections: scores, softmax and weighted values.

Sliding windows, sinks and narrow values are all expressed through torch's fused kernels. Those run
on every device, forward and backward, and never hold the scores. A kernel that the recipe names is
the only one that torch may choose, so torch raises an error where it would fall back.
"""

from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from autotune.schema.attention_kernels import AMPERE as AMPERE
from autotune.schema.attention_kernels import NAMED_KERNELS
from autotune.schema.errors import BadInput
from autotune.schema.model import Model
from autotune.workload.blocks.attention import SINK_CHANNELS, window_block

from ..internals.kernels import flash_by_document, flash_with_window
from .flex import flex

# `flash_replaced` decides which version of FlashAttention is behind torch's operators.
GPU_BACKENDS = {
    "flash2": SDPBackend.FLASH_ATTENTION,
    "flash3": SDPBackend.FLASH_ATTENTION,
    "flash4": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}


class CoreAttention(nn.Module):
    """This is causal attention over given queries, keys and values, with an optional window."""

    def __init__(self, model: Model, window: int | None) -> None:
        super().__init__()
        self.window = window
        self.flash_takes_window = model.suits_flash_window and not torch.version.hip
        self.kernel = "flash"  # `recipe.attention_kernel`
        # The lengths of the documents in packed rows. A token attends only within its own.
        self.documents: list[int] | None = None

    def forward(
        self, q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, sinks_H: Tensor | None
    ) -> Tensor:
        """Return each query's weighted sum of values, by head."""
        if self.kernel in NAMED_KERNELS and not gpu_generation(q_BSHK):
            raise BadInput(f"recipe.attention_kernel={self.kernel} trains only on a GPU.")
        if self.kernel == "flex":
            return flex(q_BSHK, k_BSHK, v_BSHK, sinks_H, self.window, self.documents)
        with self._backend(q_BSHK):
            if self.documents is None:
                return self._attend(q_BSHK, k_BSHK, v_BSHK, sinks_H)
            return self._attend_by_document(q_BSHK, k_BSHK, v_BSHK, sinks_H, self.documents)

    def _backend(self, q_BSHK: Tensor) -> AbstractContextManager[object]:
        if self.kernel == "math":
            return sdpa_kernel(SDPBackend.MATH)
        # A trace's fake tensors are on the CPU, whose fused kernel saves what a GPU's does.
        if self.kernel in GPU_BACKENDS and q_BSHK.is_cuda:
            return sdpa_kernel(GPU_BACKENDS[self.kernel])
        return nullcontext()

    def _attend_by_document(
        self,
        q_BSHK: Tensor,
        k_BSHK: Tensor,
        v_BSHK: Tensor,
        sinks_H: Tensor | None,
        lengths: list[int],
    ) -> Tensor:
        q_THK, k_THK, v_THK = (x.flatten(0, 1) for x in (q_BSHK, k_BSHK, v_BSHK))
        if self._has_flash_for(q_BSHK) and v_THK.shape[-1] == q_THK.shape[-1]:
            starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
            starts = starts.to(q_THK.device, non_blocking=True)
            mixed_THK = flash_by_document(q_THK, k_THK, v_THK, starts, max(lengths), self.window)
        else:
            queries, keys, values = (x[None].split(lengths, 1) for x in (q_THK, k_THK, v_THK))
            documents = zip(queries, keys, values, strict=True)
            outputs = [self._attend(q, k, v, sinks_H) for q, k, v in documents]
            mixed_THK = torch.cat(outputs, 1).squeeze(0)
        return mixed_THK.view(*q_BSHK.shape[:3], -1)

    def _has_flash_for(self, q_BSHK: Tensor) -> bool:
        is_flash = self.kernel not in ("math", "cudnn")
        return is_flash and self.flash_takes_window and _suits_gpu_flash(q_BSHK)

    def _attend(
        self, q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, sinks_H: Tensor | None
    ) -> Tensor:
        scale = q_BSHK.shape[-1] ** -0.5
        value_dim = v_BSHK.shape[-1]
        sink_key_K = None
        if sinks_H is not None:
            # A sink is a key with no value. It alone reads a new channel, where each query holds
            # its head's score.
            scores_HK = F.pad(sinks_H[:, None] / scale, (SINK_CHANNELS - 1, 0))
            q_BSHK = torch.cat([q_BSHK, scores_HK.expand(*q_BSHK.shape[:-1], -1)], -1)
            sink_key_K = F.pad(q_BSHK.new_ones(1), (q_BSHK.shape[-1] - 1, 0))
        k_BSHK = _widened(k_BSHK, q_BSHK.shape[-1])
        if self.kernel != "cudnn" or not q_BSHK.is_cuda:  # it alone takes MLA's narrower values
            v_BSHK = _widened(v_BSHK, q_BSHK.shape[-1])
        if not self.window or self.window >= q_BSHK.shape[1]:
            mixed_BSHK = _causal(q_BSHK, k_BSHK, v_BSHK, scale, sink_key_K)
        elif self._has_flash_for(q_BSHK):
            mixed_BSHK = flash_with_window(q_BSHK, k_BSHK, v_BSHK, scale, self.window)
        else:
            mixed_BSHK = _windowed(q_BSHK, k_BSHK, v_BSHK, scale, self.window, sink_key_K)
        return mixed_BSHK if mixed_BSHK.shape[-1] == value_dim else mixed_BSHK[..., :value_dim]


def gpu_generation(x: Tensor) -> int:
    """Return the major compute capability of the tensor's GPU, or 0 on a CPU.

    A trace replaces this function, to answer for the device that it stands in for.
    """
    return torch.cuda.get_device_capability()[0] if x.is_cuda else 0


def _suits_gpu_flash(q_BSHK: Tensor) -> bool:
    """Return whether FlashAttention can run: it needs 16 bits, and Ampere or later."""
    return q_BSHK.dtype != torch.float32 and gpu_generation(q_BSHK) >= AMPERE


def _widened(x_BSHK: Tensor, channels: int) -> Tensor:
    """Return the heads padded with zeros to this many channels."""
    missing = channels - x_BSHK.shape[-1]
    return F.pad(x_BSHK, (0, missing)) if missing else x_BSHK


def _causal(
    q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, scale: float, sink_key_K: Tensor | None
) -> Tensor:
    """Return full causal attention. A sink becomes one more token, before all the others."""
    if sink_key_K is None:
        return _fused(q_BSHK, k_BSHK, v_BSHK, scale)
    k_BSHK = torch.cat([sink_key_K.expand_as(k_BSHK[:, :1]), k_BSHK], 1)
    return _fused(_padded(q_BSHK, before=1), k_BSHK, _padded(v_BSHK, before=1), scale)[:, 1:]


def _windowed(
    q_BSHK: Tensor,
    k_BSHK: Tensor,
    v_BSHK: Tensor,
    scale: float,
    window: int,
    sink_key_K: Tensor | None,
) -> Tensor:
    """Return sliding-window attention, at a cost that is linear in the length.

    Each block of queries attends to its own keys and to the window before them.
    """
    batch, length = q_BSHK.shape[:2]
    size = window_block(window, length)
    blocks = -(-length // size)
    padding = -length % size

    def with_the_window_before(x_BSHK: Tensor, first_K: Tensor | None) -> Tensor:
        x = _padded(x_BSHK, before=size, after=padding).unflatten(1, (-1, size))
        # No query can see as far back as the first of those keys, which leaves its place to the
        # sink.
        if first_K is None:
            first = torch.zeros_like(x[:, 1:, :1])
        else:
            first = first_K.expand_as(x[:, 1:, :1])
        return torch.cat([first, x[:, :-1, size - window + 1 :], x[:, 1:]], 2).flatten(0, 1)

    # Positions count from the start of their block.
    key = torch.arange(-window, size, device=q_BSHK.device)
    query = key[window:, None]
    start = size * torch.arange(blocks, device=key.device).view(-1, 1, 1, 1)
    visible = (key <= query) & (key > query - window) & (start + key >= 0)
    if sink_key_K is not None:
        visible = visible | (key == -window)
    mixed = _fused(
        _padded(q_BSHK, after=padding).unflatten(1, (-1, size)).flatten(0, 1),
        with_the_window_before(k_BSHK, sink_key_K),
        with_the_window_before(v_BSHK, None),
        scale,
        visible.repeat(batch, 1, 1, 1),
    )
    return mixed.reshape(batch, -1, *mixed.shape[2:])[:, :length]


def _padded(x_BSHK: Tensor, *, before: int = 0, after: int = 0) -> Tensor:
    """Return the sequences with tokens of zeros added at their ends."""
    return F.pad(x_BSHK, (0, 0, 0, 0, before, after)) if before or after else x_BSHK


def _fused(
    q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, scale: float, visible: Tensor | None = None
) -> Tensor:
    """Return torch's fused attention, which is causal unless it is given a mask."""
    queries_per_key = q_BSHK.shape[2] // k_BSHK.shape[2]
    is_grouped_on_gpu = queries_per_key > 1 and gpu_generation(q_BSHK) > 0
    if is_grouped_on_gpu and (not _suits_gpu_flash(q_BSHK) or visible is not None):
        # The GPU's default kernel for a mask or for fp32 takes no grouped queries, and the
        # fallback holds every score.
        k_BSHK, v_BSHK = (x.repeat_interleave(queries_per_key, dim=2) for x in (k_BSHK, v_BSHK))
    return F.scaled_dot_product_attention(
        q_BSHK.transpose(1, 2),
        k_BSHK.transpose(1, 2),
        v_BSHK.transpose(1, 2),
        attn_mask=visible,
        is_causal=visible is None,
        scale=scale,
        enable_gqa=q_BSHK.shape[2] != k_BSHK.shape[2],
    ).transpose(1, 2)
