"""Attention projects to grouped queries (GQA), or through latents as in DeepSeek-V3 (MLA).

A tensor-parallel rank has only some of the heads, so their number is always read off a tensor.
"""

import torch
from torch import Tensor, nn

from autotune.schema.model import Model

from .core import CoreAttention
from .norm import make_norm
from .rope import Rotation, rotate


class Sinks(nn.Module):
    """An attention sink is a learned score per head that takes a share of the softmax.

    It has no value, so it adds nothing to the output.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads))

    def forward(self) -> Tensor:
        """Return the scores. This is a call so that tensor parallelism can hook it."""
        return self.weight


class _AttentionBase(nn.Module):
    """Both kinds of attention share everything from the queries, keys and values on."""

    def __init__(self, model: Model, window: int | None) -> None:
        super().__init__()
        self.head_dim = model.head_dim
        self.sinks = Sinks(model.heads) if model.attention_sinks else None
        self.core: nn.Module = CoreAttention(model, window)
        self.out = nn.Linear(model.heads * model.head_dim, model.hidden, model.out_bias)

    def _attend(self, q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor) -> Tensor:
        sinks_H = None if self.sinks is None else self.sinks()
        mixed_BSHK = self.core(q_BSHK, k_BSHK, v_BSHK, sinks_H)
        out_BSD: Tensor = self.out(mixed_BSHK.flatten(2))
        return out_BSD


class Attention(_AttentionBase):
    """This is multi-head or grouped-query attention, with optional norms on queries and keys."""

    def __init__(self, model: Model, window: int | None = None) -> None:
        super().__init__(model, window)
        self.query = nn.Linear(model.hidden, model.query_width, model.qkv_bias)
        self.key = nn.Linear(model.hidden, model.kv_width, model.qkv_bias)
        self.value = nn.Linear(model.hidden, model.kv_width, model.qkv_bias)
        self.norms_each_head = model.qk_norm == "per_head"
        self.query_norm = _qk_norm(model, model.query_width)
        self.key_norm = _qk_norm(model, model.kv_width)

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        """Return the attention block's output, of the input's shape."""
        q_BSHK = self._heads(self.query(x_BSD), self.query_norm, rotation)
        k_BSHK = self._heads(self.key(x_BSD), self.key_norm, rotation)
        v_BSHK = self.value(x_BSD).unflatten(-1, (-1, self.head_dim))
        return self._attend(q_BSHK, k_BSHK, v_BSHK)

    def _heads(self, projected: Tensor, norm: nn.Module, rotation: Rotation | None) -> Tensor:
        """Return queries or keys split into heads, normed and rotated."""
        by_head = (-1, self.head_dim)
        if self.norms_each_head:
            x_BSHK: Tensor = norm(projected.unflatten(-1, by_head))
        else:
            x_BSHK = norm(projected).unflatten(-1, by_head)
        return x_BSHK if rotation is None else rotate(x_BSHK, rotation)


class LatentAttention(_AttentionBase):
    """Multi-head latent attention rebuilds keys and values from one narrow latent.

    Rotary positions go in channels of their own, which all heads' keys share.
    """

    def __init__(self, model: Model, window: int | None = None) -> None:
        super().__init__(model, window)
        assert model.kv_lora_rank
        self.rope_head_dim = model.rope_head_dim
        self.query_latent = _latent(model, model.q_lora_rank)
        self.query = nn.Linear(model.q_lora_rank or model.hidden, model.query_width, bias=False)
        self.key_value_latent = _latent(model, model.kv_lora_rank)
        self.key_value = nn.Linear(model.kv_lora_rank, 2 * model.heads * model.head_dim, bias=False)
        self.rope_key: nn.Linear | None = None
        if model.rope_head_dim:
            self.rope_key = nn.Linear(model.hidden, model.rope_head_dim, bias=False)

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        """Return the attention block's output, of the input's shape."""
        q_shape = (-1, self.head_dim + self.rope_head_dim)
        kv_shape = (-1, 2, self.head_dim)
        q_BSHK = self.query(self.query_latent(x_BSD)).unflatten(-1, q_shape)
        kv_BSH2K = self.key_value(self.key_value_latent(x_BSD)).unflatten(-1, kv_shape)
        k_BSHK, v_BSHK = kv_BSH2K.unbind(-2)
        if self.rope_key is not None:
            q_BSHK, rope_query = q_BSHK.split([self.head_dim, self.rope_head_dim], -1)
            rope_key = self.rope_key(x_BSD)[:, :, None]
            if rotation is not None:
                rope_query, rope_key = rotate(rope_query, rotation), rotate(rope_key, rotation)
            q_BSHK = torch.cat([q_BSHK, rope_query], -1)
            k_BSHK = torch.cat([k_BSHK, rope_key.expand_as(rope_query)], -1)
        return self._attend(q_BSHK, k_BSHK, v_BSHK)


def _qk_norm(model: Model, full_width: int) -> nn.Module:
    width = model.head_dim if model.qk_norm == "per_head" else full_width
    return make_norm(model, width, present=model.qk_norm != "none")


def _latent(model: Model, rank: int | None) -> nn.Module:
    """Return the normed projection down to a latent, or the identity if there is no latent."""
    if not rank:
        return nn.Identity()
    return nn.Sequential(nn.Linear(model.hidden, rank, bias=False), make_norm(model, rank))
