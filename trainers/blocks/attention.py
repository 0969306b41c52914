"""Attention's projections: grouped-query, or through latents as in DeepSeek-V3.

A tensor-parallel rank has only some of the heads, so their number is always read off a tensor.
"""

import torch
from torch import Tensor, nn

from autotune.schema.model import Model

from .core import Core
from .norm import make_norm
from .rope import Rotation, rotate


class Sinks(nn.Module):
    """One score for each head, which takes a share of the softmax and adds nothing."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads))

    def forward(self) -> Tensor:
        return self.weight


class _AnyAttention(nn.Module):
    def __init__(self, model: Model, window: int | None) -> None:
        super().__init__()
        self.head_dim = model.head_dim
        self.sinks = Sinks(model.heads) if model.attention_sinks else None
        self.core: nn.Module = Core(model, window)
        self.out = nn.Linear(model.heads * model.head_dim, model.hidden, model.out_bias)

    def _attend(self, q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor) -> Tensor:
        mixed_BSHK = self.core(q_BSHK, k_BSHK, v_BSHK, None if self.sinks is None else self.sinks())
        out_BSD: Tensor = self.out(mixed_BSHK.flatten(2))
        return out_BSD


class Attention(_AnyAttention):
    def __init__(self, model: Model, window: int | None = None) -> None:
        super().__init__(model, window)
        self.query = nn.Linear(model.hidden, model.query_width, model.qkv_bias)
        self.key = nn.Linear(model.hidden, model.kv_width, model.qkv_bias)
        self.value = nn.Linear(model.hidden, model.kv_width, model.qkv_bias)
        self.norms_each_head, normed = model.qk_norm == "per_head", model.qk_norm != "none"
        self.query_norm, self.key_norm = (
            make_norm(model, model.head_dim if self.norms_each_head else width, present=normed)
            for width in (model.query_width, model.kv_width)
        )

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        q_BSHK = self._heads(self.query(x_BSD), self.query_norm, rotation)
        k_BSHK = self._heads(self.key(x_BSD), self.key_norm, rotation)
        return self._attend(q_BSHK, k_BSHK, self.value(x_BSD).unflatten(-1, (-1, self.head_dim)))

    def _heads(self, projected: Tensor, norm: nn.Module, rotation: Rotation | None) -> Tensor:
        heads = (-1, self.head_dim)
        x_BSHK: Tensor = (
            norm(projected.unflatten(-1, heads))
            if self.norms_each_head
            else norm(projected).unflatten(-1, heads)
        )
        return x_BSHK if rotation is None else rotate(x_BSHK, rotation)


class LatentAttention(_AnyAttention):
    """Keys and values are rebuilt from one narrow latent. Positions go in channels of their own, shared by all keys."""

    def __init__(self, model: Model, window: int | None = None) -> None:
        super().__init__(model, window)
        assert model.kv_lora_rank
        self.rope_head_dim = model.rope_head_dim
        self.query_latent = (
            _latent(model, model.q_lora_rank) if model.q_lora_rank else nn.Identity()
        )
        self.query = nn.Linear(model.q_lora_rank or model.hidden, model.query_width, bias=False)
        self.key_value_latent = _latent(model, model.kv_lora_rank)
        self.key_value = nn.Linear(model.kv_lora_rank, 2 * model.heads * model.head_dim, bias=False)
        self.rope_key = (
            nn.Linear(model.hidden, model.rope_head_dim, bias=False)
            if model.rope_head_dim
            else None
        )

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        q_BSHK = self.query(self.query_latent(x_BSD)).unflatten(
            -1, (-1, self.head_dim + self.rope_head_dim)
        )
        k_BSHK, v_BSHK = (
            self.key_value(self.key_value_latent(x_BSD))
            .unflatten(-1, (-1, 2, self.head_dim))
            .unbind(-2)
        )
        if self.rope_key is not None:
            q_BSHK, rope_query = q_BSHK.split([self.head_dim, self.rope_head_dim], -1)
            rope_key = self.rope_key(x_BSD)[:, :, None]
            if rotation is not None:
                rope_query, rope_key = rotate(rope_query, rotation), rotate(rope_key, rotation)
            q_BSHK = torch.cat([q_BSHK, rope_query], -1)
            k_BSHK = torch.cat([k_BSHK, rope_key.expand_as(rope_query)], -1)
        return self._attend(q_BSHK, k_BSHK, v_BSHK)


def _latent(model: Model, rank: int) -> nn.Module:
    return nn.Sequential(nn.Linear(model.hidden, rank, bias=False), make_norm(model, rank))
