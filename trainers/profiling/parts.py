"""Take a model apart: its embedding, its layers, its towers and its head."""

from collections.abc import Hashable
from copy import deepcopy
from functools import cached_property
from typing import Any

from torch import nn

from .building import kind_of
from .layers import FoundTower, find_layers, linears_of, width_of
from .recognition import first_stated
from .records import LayerGroup


class Parts:
    """The parts of one model. Each parameter is counted in one part at most."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.kind = kind_of(model)
        self.config, self.embedding = model.config, None
        if self.kind not in ("vision", "diffusion"):
            # It is a copy, since the runs change the model's own.
            self.config = deepcopy(model.config.get_text_config(decoder=True))
            self.embedding = model.get_input_embeddings()
        self.layers, self.towers = find_layers(model, self.kind)

        ends = (getattr(end, "weight", None) for end in (self.embedding, self.head))
        self._counted: set[nn.Parameter] = {weight for weight in ends if weight is not None}
        self.main = LayerGroup(self.layers, self.config, self._counted)
        self.tower_groups = {
            tower.name: LayerGroup(tower.layers, self.config_of(tower), self._counted)
            for tower in self.towers
        }
        self.other_tower_parameters = {
            tower.name: self._take_other_parameters(tower) for tower in self.towers
        }

    @cached_property
    def head(self) -> Any:
        """The linear layer that makes the logits: the last one, unless the model says."""
        head = self.model.get_output_embeddings() if self.embedding is not None else None
        if isinstance(head, nn.Linear):
            return head
        return self.model.get_submodule(list(linears_of(self.model))[-1])

    @cached_property
    def decoder(self) -> nn.Module:
        """The smallest module that holds the main stack's layers and its embedding."""
        needed = {*self.layers, self.embedding} - {None}
        holders = [module for module in self.model.modules() if _holds(module, needed)]
        decoder: nn.Module = holders[-1] if self.towers else self.model
        return decoder

    @property
    def hidden(self) -> int:
        """The width of a token between two of the main stack's layers."""
        stated = first_stated(self.config, "hidden_size", "d_model")
        return stated if isinstance(stated, int) else width_of(self.layers[0])

    @cached_property
    def kinds(self) -> dict[nn.Module, Hashable]:
        """The kind of every layer, in the main stack and in the towers."""
        groups = (self.main, *self.tower_groups.values())
        return {layer: kind for group in groups for layer, kind in group.kinds.items()}

    def config_of(self, tower: FoundTower) -> Any:
        """Return the tower's own config, or else the main stack's."""
        return getattr(tower.module, "config", self.config)

    def _take_other_parameters(self, tower: FoundTower) -> int:
        """Count a tower's weights outside its layers. The first vision tower has the projectors."""
        weights = set(tower.module.parameters())
        first = next((other for other in self.towers if other.reads == "images"), None)
        if tower is first:
            others = [other.module for other in self.towers if other is not tower]
            elsewhere = nn.ModuleList([self.decoder, self.head, *others]).parameters()
            weights |= set(self.model.parameters()) - set(elsewhere)
        weights -= self._counted
        self._counted |= weights
        return sum(weight.numel() for weight in weights)


def _holds(module: nn.Module, needed: set[Any]) -> bool:
    return module not in needed and needed <= set(module.modules())
