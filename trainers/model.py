"""A plain decoder that knows nothing of parallelism. blocks/ has its parts, and the key to the shape suffixes."""

from collections.abc import Collection, Iterator
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.model import Model

from .blocks.attention import Attention, LatentAttention
from .blocks.experts import SparseMLP
from .blocks.mlp import ACTIVATIONS, MLP
from .blocks.norm import make_norm
from .blocks.rope import Rotation, rope_rotation, rotate

__all__ = [
    "ACTIVATIONS",
    "MLP",
    "Attention",
    "Decoder",
    "Layer",
    "Rotation",
    "make_norm",
    "rope_rotation",
    "rotate",
]

Part = TypeVar("Part", bound=nn.Module)


class Layer(nn.Module):
    def __init__(self, model: Model, number: int = 0) -> None:
        super().__init__()
        self.number = number
        self.attention_norm = make_norm(model, model.hidden, present=model.pre_norms)
        self.attention = (LatentAttention if model.kv_lora_rank else Attention)(
            model, model.window_of(number)
        )
        self.attention_post_norm = make_norm(model, model.hidden, present=model.post_norms)
        self.mlp_norm = make_norm(model, model.hidden, present=model.pre_norms)
        self.mlp = (
            SparseMLP(model) if model.experts and number >= model.dense_layers else MLP(model)
        )
        self.mlp_post_norm = make_norm(model, model.hidden, present=model.post_norms)

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        x_BSD, normed_BSD = self.up_to_mlp(x_BSD, rotation)
        out_BSD: Tensor = x_BSD + self.mlp_post_norm(self.mlp(normed_BSD))
        return out_BSD

    def up_to_mlp(self, x_BSD: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor]:
        x_BSD = x_BSD + self.attention_post_norm(
            self.attention(self.attention_norm(x_BSD), rotation)
        )
        return x_BSD, self.mlp_norm(x_BSD)


class Decoder(nn.Module):
    """All of a model, or a run of its layers with or without its ends."""

    def __init__(
        self,
        model: Model,
        layers: range | None = None,
        *,
        first: bool = True,
        last: bool = True,
        only: Collection[int] | None = None,
    ) -> None:
        """With `only`, it has just those of its layers, which stand in for the others."""
        super().__init__()
        self.model = model
        self.span = range(model.layers) if layers is None else layers
        self.first_position = 0  # of the tokens that it is given, in their sequence
        self.embedding = nn.Embedding(model.vocab, model.hidden) if first else None
        rows = model.learned_positions
        self.positions = nn.Embedding(rows, model.hidden) if first and rows else None
        self.layers = nn.ModuleList(
            Layer(model, each) for each in self.span if only is None or each in only
        )
        self.norm = make_norm(model, model.hidden, present=last)
        self.head = nn.Linear(model.hidden, model.vocab, bias=False) if last else None
        self.head_gives_loss = False  # it takes the targets, and keeps its logits to itself
        self.tie_embeddings()

    @property
    def shares_table(self) -> bool:
        return self.model.tied_embeddings and self.embedding is not None and self.head is not None

    def tie_embeddings(self) -> None:
        """Call this again after anything that replaces parameters module by module."""
        if self.shares_table:
            assert self.embedding is not None and self.head is not None
            self.head.weight = self.embedding.weight

    def each(self, kind: type[Part]) -> Iterator[Part]:
        """Its modules of one kind, however they have been wrapped."""
        return (module for module in list(self.modules()) if isinstance(module, kind))

    def forward(self, tokens_BS: Tensor, targets_BS: Tensor | None = None) -> Tensor:
        """The logits, or given targets the mean loss. Without an end, hidden states go in or come out instead."""
        length = (tokens_BS if targets_BS is None else targets_BS).shape[1]
        positions_S = torch.arange(
            self.first_position, self.first_position + length, device=tokens_BS.device
        )
        x_BSD: Tensor = tokens_BS if self.embedding is None else self.embedding(tokens_BS)
        if self.positions is not None:
            x_BSD = x_BSD + self.positions(positions_S[None])
        rotation = (
            None
            if self.model.learned_positions
            else rope_rotation(self.model, positions_S, x_BSD.dtype)
        )
        for layer in self.layers:
            x_BSD = layer(x_BSD, rotation)
        if self.head is None:
            return x_BSD
        if self.head_gives_loss:
            loss: Tensor = self.head(self.norm(x_BSD), targets_BS=targets_BS)
            return loss
        logits: Tensor = self.head(self.norm(x_BSD))
        if targets_BS is None:
            return logits
        # Rebinding frees the 16-bit logits before the loss allocates its own.
        logits = logits.flatten(0, 1).float()
        return F.cross_entropy(logits, targets_BS.flatten())
