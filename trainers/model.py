"""The model is a plain decoder that knows nothing of parallelism.

blocks/ has its parts, and the key to the shape suffixes.
"""

from collections.abc import Collection, Iterator
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.model import Model

from .blocks.attention import Attention, LatentAttention
from .blocks.experts import SparseMLP
from .blocks.mlp import MLP
from .blocks.norm import make_norm
from .blocks.rope import Rotation, rope_rotation

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class Layer(nn.Module):
    """A layer is attention and then an MLP or experts, each added to the residual stream."""

    def __init__(self, model: Model, number: int = 0) -> None:
        super().__init__()
        self.number = number
        attention_class = LatentAttention if model.kv_lora_rank else Attention
        is_sparse = model.experts and number >= model.dense_layers
        self.attention_norm = make_norm(model, model.hidden, present=model.pre_norms)
        self.attention = attention_class(model, model.window_of(number))
        self.attention_post_norm = make_norm(model, model.hidden, present=model.post_norms)
        self.mlp_norm = make_norm(model, model.hidden, present=model.pre_norms)
        self.mlp = SparseMLP(model) if is_sparse else MLP(model)
        self.mlp_post_norm = make_norm(model, model.hidden, present=model.post_norms)

    def forward(self, x_BSD: Tensor, rotation: Rotation | None) -> Tensor:
        """Return the residual stream after this layer."""
        x_BSD, normed_BSD = self.up_to_mlp(x_BSD, rotation)
        out_BSD: Tensor = x_BSD + self.mlp_post_norm(self.mlp(normed_BSD))
        return out_BSD

    def up_to_mlp(self, x_BSD: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor]:
        """Return the residual stream after attention, and the MLP's input.

        This is the part that is compiled in a layer with experts.
        """
        attended_BSD = self.attention(self.attention_norm(x_BSD), rotation)
        attended_BSD = self.attention_post_norm(attended_BSD)
        x_BSD = x_BSD + attended_BSD
        del attended_BSD  # backward does not need it
        return x_BSD, self.mlp_norm(x_BSD)


def matrix_name(path: str) -> str:
    """Return the name by which rules and jobs know the linear module at this path in a layer."""
    return path.removesuffix(".0")  # a latent's projection is the first module of a Sequential


class Decoder(nn.Module):
    """A decoder is a whole model, or a pipeline's chunk of its layers."""

    def __init__(
        self,
        model: Model,
        layers: range | None = None,
        *,
        first: bool = True,
        last: bool = True,
        only: Collection[int] | None = None,
    ) -> None:
        """Build the given layers, with the embedding if `first` and the head if `last`.

        With `only`, just those of its layers are built, and they stand in for the others.
        """
        super().__init__()
        self.model = model
        span = range(model.layers) if layers is None else layers
        self.first_position = 0  # of the tokens that it is given, in their sequence
        self.embedding = nn.Embedding(model.vocab, model.hidden) if first else None
        self.positions: nn.Embedding | None = None
        if first and model.learned_positions:
            self.positions = nn.Embedding(model.learned_positions, model.hidden)
        self.layers = nn.ModuleList(
            Layer(model, number) for number in span if only is None or number in only
        )
        self.norm = make_norm(model, model.hidden, present=last)
        self.head = nn.Linear(model.hidden, model.vocab, bias=False) if last else None
        self.head_gives_loss = False  # it takes the targets, and keeps its logits to itself
        self.tie_embeddings()

    @property
    def shares_embedding(self) -> bool:
        """Return whether it holds both ends of a model with tied embeddings."""
        return self.model.tied_embeddings and self.embedding is not None and self.head is not None

    def tie_embeddings(self) -> None:
        """Make the head share the embedding's weight, if the model ties them.

        Call this again after anything that replaces parameters module by module.
        """
        if self.shares_embedding:
            assert self.embedding is not None and self.head is not None
            self.head.weight = self.embedding.weight

    def modules_of(self, kind: type[ModuleT]) -> Iterator[ModuleT]:
        """Yield its modules of one class, however they have been wrapped."""
        return (module for module in list(self.modules()) if isinstance(module, kind))

    def forward(self, tokens_BS: Tensor, targets_BS: Tensor | None = None) -> Tensor:
        """Return the logits or, given targets, the mean loss.

        A chunk without the embedding takes hidden states in place of tokens, and a chunk without
        the head returns them.
        """
        length = (tokens_BS if targets_BS is None else targets_BS).shape[1]
        start = self.first_position
        positions_S = torch.arange(start, start + length, device=tokens_BS.device)
        x_BSD: Tensor = tokens_BS if self.embedding is None else self.embedding(tokens_BS)
        if self.positions is not None:
            x_BSD = x_BSD + self.positions(positions_S[None])
        rotation = None
        if not self.model.learned_positions:
            rotation = rope_rotation(self.model, positions_S, x_BSD.dtype)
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
