"""Rotary position embeddings (RoPE) turn each pair of channels by an angle set by the position."""

import torch
from torch import Tensor

from autotune.schema.model import Model

Rotation = tuple[Tensor, Tensor]
"""The cosines and the signed sines of the angles, each of shape (S, 1, K)."""


def rope_rotation(model: Model, positions_S: Tensor, dtype: torch.dtype) -> Rotation:
    """Return the rotation for these positions, which all layers share."""
    channels = model.rope_head_dim if model.kv_lora_rank else model.head_dim
    exponents = torch.arange(0, channels, 2, device=positions_S.device) / channels
    angles = torch.outer(positions_S.float(), model.rope_theta**-exponents)
    cos, sin = angles.cos(), angles.sin()
    cos_S1K = torch.cat([cos, cos], -1)[:, None].to(dtype)
    signed_sin_S1K = torch.cat([-sin, sin], -1)[:, None].to(dtype)
    return cos_S1K, signed_sin_S1K


def rotate(x_BSHK: Tensor, rotation: Rotation) -> Tensor:
    """Return rotated heads. Channel i pairs with channel i + K/2, as in Hugging Face's Llama."""
    cos_S1K, signed_sin_S1K = rotation
    return torch.addcmul(x_BSHK * cos_S1K, x_BSHK.roll(x_BSHK.shape[-1] // 2, -1), signed_sin_S1K)
