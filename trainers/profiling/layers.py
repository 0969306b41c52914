"""Find a model's layers, the towers that some of them form, and the blocks inside each."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from autotune.schema.errors import BadInput
from autotune.schema.profile import ModelKind
from autotune.workload.towers import TowerInput

IMAGE_PATHS = re.compile(r"vision|visual|image_|qformer|perceiver")
UNUSED_PATHS = re.compile(r"audio|video_tower|vqmodel|tokenizer|(^|\.)dit\.")
REST = ""
"""The name of all that a layer does outside its blocks, such as its norms and residual sums."""


@dataclass(kw_only=True)
class FoundTower:
    """A module that feeds the main stack, with its layers."""

    name: str
    reads: TowerInput
    module: nn.Module
    layers: list[nn.Module] = field(default_factory=list)


def find_layers(model: nn.Module, kind: ModelKind) -> tuple[list[nn.Module], list[FoundTower]]:
    """Return the layers of the main stack, and the towers."""
    main: list[nn.Module] = []
    towers: dict[str, FoundTower] = {}
    for path, layers in _layer_lists(model):
        root = _tower_root(model, path, kind)
        if root is None:
            main += layers
            continue
        name, reads = root
        tower = FoundTower(name=name, reads=reads, module=model.get_submodule(name))
        towers.setdefault(name, tower).layers.extend(layers)
    if not main:
        raise BadInput(f"{type(model).__name__} has no list of layers")
    return main, list(towers.values())


def blocks_of(layer: nn.Module) -> dict[str, nn.Module]:
    """Return the modules in a layer that are more than one matrix or norm, by their path."""
    blocks: dict[str, nn.Module] = {}
    for name, child in layer.named_children():
        if isinstance(child, nn.ModuleList):
            blocks |= {f"{name}.{path}": block for path, block in blocks_of(child).items()}
        elif _count_matrices(child) > 1:
            blocks[name] = child
    return blocks


def linears_of(module: nn.Module) -> dict[str, tuple[int, int]]:
    """Return the inputs and the outputs of each linear layer in a module, by its path."""
    sides = {}
    for path, child in module.named_modules():
        if isinstance(child, nn.Linear):
            sides[path] = child.in_features, child.out_features
        elif isinstance(child, Conv1D):  # GPT-2's name for a linear layer
            sides[path] = child.nx, child.nf
    return sides


def count_parameters(module: nn.Module) -> int:
    """Return a module's parameters, with those that it has twice counted once."""
    return sum(parameter.numel() for parameter in module.parameters())


def width_of(layer: nn.Module) -> int:
    """Return the width of a layer's input, which its first matrix reads."""
    sides = list(linears_of(layer).values())
    return sides[0][0] if sides else next(layer.parameters()).shape[0]


def signature_of(layer: nn.Module) -> Hashable:
    """Return what is equal in layers that do the same work: their shapes and their switches."""
    shapes = tuple((path, tuple(weight.shape)) for path, weight in layer.named_parameters())
    switches = tuple(
        (path, type(module).__name__, name, value)
        for path, module in layer.named_modules()
        for name, value in vars(module).items()
        if value is None or isinstance(value, bool | str)
    )
    return shapes, switches


def _count_matrices(module: nn.Module) -> int:
    return sum(parameter.ndim > 1 for parameter in module.parameters())


def _layer_lists(module: nn.Module, path: str = "") -> Iterator[tuple[str, list[nn.Module]]]:
    """Yield the outermost lists of layers, each with its path."""
    for name, child in module.named_children():
        is_list = isinstance(child, nn.ModuleList) and len(child) > 0
        members = list(child.children())
        if is_list and any(map(_is_layer, members)):
            yield path + name, [member for member in members if count_parameters(member)]
        else:
            yield from _layer_lists(child, f"{path}{name}.")


def _is_layer(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList):
        return False
    return isinstance(module, GradientCheckpointingLayer) or _count_matrices(module) > 1


def _tower_root(model: Any, path: str, kind: ModelKind) -> tuple[str, TowerInput] | None:
    """Return the path of the tower that holds these layers and what it reads, if there is one."""
    if kind in ("vision", "diffusion"):
        return None
    patterns: dict[TowerInput, re.Pattern[str]] = {"other": UNUSED_PATHS, "images": IMAGE_PATHS}
    for reads, pattern in patterns.items():
        if match := pattern.search(path):
            return path[: (path + ".").index(".", match.end() - 1)], reads
    parts = path.split(".")
    if kind == "encoder_decoder" and "encoder" in parts and not _has_decoder_first(parts):
        return ".".join(parts[: parts.index("encoder") + 1]), "source"
    return None


def _has_decoder_first(parts: list[str]) -> bool:
    """Return whether the path is inside a decoder that is built of an encoder, such as BERT."""
    return any(part.endswith("decoder") for part in parts[: parts.index("encoder")])
