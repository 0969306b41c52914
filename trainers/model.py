"""A plain decoder that knows nothing of parallelism.

Suffixes give shapes: B batch, S sequence, D hidden, H heads, K head size, V vocabulary.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.model import Model

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
}

Rotation = tuple[Tensor, Tensor]


def make_norm(model: Model, width: int) -> nn.Module:
    return nn.RMSNorm(width, model.norm_eps) if model.norm == "rmsnorm" else nn.LayerNorm(width, model.norm_eps)


def rope_rotation(model: Model, positions_S: Tensor, dtype: torch.dtype) -> Rotation:
    exponents = torch.arange(0, model.head_dim, 2, device=positions_S.device) / model.head_dim
    angles = torch.outer(positions_S.float(), model.rope_theta**-exponents)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos], -1)[:, None].to(dtype), torch.cat([-sin, sin], -1)[:, None].to(dtype)


def rotate(x_BSHK: Tensor, rotation: Rotation) -> Tensor:
    """Channel i is paired with channel i + K/2, as in Hugging Face's Llama."""
    cos_S1K, signed_sin_S1K = rotation
    return torch.addcmul(x_BSHK * cos_S1K, x_BSHK.roll(x_BSHK.shape[-1] // 2, -1), signed_sin_S1K)


class Attention(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.head_dim = model.head_dim
        self.queries_per_key = model.heads // model.kv_heads
        self.query = nn.Linear(model.hidden, model.query_width, model.qkv_bias)
        self.key = nn.Linear(model.hidden, model.kv_width, model.qkv_bias)
        self.value = nn.Linear(model.hidden, model.kv_width, model.qkv_bias)
        self.out = nn.Linear(model.query_width, model.hidden, model.out_bias)
        self.query_norm = make_norm(model, model.head_dim) if model.qk_norm == "per_head" else nn.Identity()
        self.key_norm = make_norm(model, model.head_dim) if model.qk_norm == "per_head" else nn.Identity()

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        heads = (-1, self.head_dim)  # a tensor-parallel rank has only some of them
        q_BSHK = self.query_norm(self.query(x_BSD).unflatten(-1, heads))
        k_BSHK = self.key_norm(self.key(x_BSD).unflatten(-1, heads))
        v_BSHK = self.value(x_BSD).unflatten(-1, heads)
        if rotation is not None:
            q_BSHK, k_BSHK = rotate(q_BSHK, rotation), rotate(k_BSHK, rotation)
        if self.queries_per_key > 1 and q_BSHK.is_cuda and q_BSHK.dtype == torch.float32:
            # A GPU's fused kernels for grouped queries are 16-bit, and the fallback holds every score.
            k_BSHK, v_BSHK = (x.repeat_interleave(self.queries_per_key, dim=2) for x in (k_BSHK, v_BSHK))
        mixed_BHSK = F.scaled_dot_product_attention(
            q_BSHK.transpose(1, 2),
            k_BSHK.transpose(1, 2),
            v_BSHK.transpose(1, 2),
            is_causal=True,
            enable_gqa=q_BSHK.shape[2] != k_BSHK.shape[2],
        )
        out_BSD: Tensor = self.out(mixed_BHSK.transpose(1, 2).flatten(2))
        return out_BSD


class MLP(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.gate = nn.Linear(model.hidden, model.ffn_hidden, model.mlp_bias) if model.gated_mlp else None
        self.up = nn.Linear(model.hidden, model.ffn_hidden, model.mlp_bias)
        self.down = nn.Linear(model.ffn_hidden, model.hidden, model.mlp_bias)
        self.activation = ACTIVATIONS[model.activation]()

    def forward(self, x_BSD: Tensor) -> Tensor:
        wide = self.activation(self.gate(x_BSD)) * self.up(x_BSD) if self.gate else self.activation(self.up(x_BSD))
        out_BSD: Tensor = self.down(wide)
        return out_BSD


class Layer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.attention_norm = make_norm(model, model.hidden)
        self.attention = Attention(model)
        self.mlp_norm = make_norm(model, model.hidden)
        self.mlp = MLP(model)

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        x_BSD = x_BSD + self.attention(self.attention_norm(x_BSD), rotation)
        out_BSD: Tensor = x_BSD + self.mlp(self.mlp_norm(x_BSD))
        return out_BSD


class Decoder(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.embedding = nn.Embedding(model.vocab, model.hidden)
        self.positions = nn.Embedding(model.learned_positions, model.hidden) if model.learned_positions else None
        self.layers = nn.ModuleList(Layer(model) for _ in range(model.layers))
        self.norm = make_norm(model, model.hidden)
        self.head = nn.Linear(model.hidden, model.vocab, bias=False)
        self.tie_embeddings()

    def tie_embeddings(self) -> None:
        """Call this again after anything that replaces parameters module by module."""
        if self.model.tied_embeddings:
            self.head.weight = self.embedding.weight

    def forward(self, tokens_BS: Tensor) -> Tensor:
        positions_S = torch.arange(tokens_BS.shape[1], device=tokens_BS.device)
        x_BSD = self.embedding(tokens_BS)
        rotation = None
        if self.positions:
            x_BSD = x_BSD + self.positions(positions_S[None])
        else:
            rotation = rope_rotation(self.model, positions_S, x_BSD.dtype)
        for layer in self.layers:
            x_BSD = layer(x_BSD, rotation)
        logits_BSV: Tensor = self.head(self.norm(x_BSD))
        return logits_BSV
