"""Initial weights depend on the seed and not on the layout."""

import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .adapters.lora import AdaptedLinear
from .blocks.experts import Experts
from .model import Decoder, Layer

INIT_STD = 0.02


def local_shard(tensor: torch.Tensor) -> torch.Tensor:
    """Return this rank's part of a tensor, detached and sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def on_gradient(parameter: nn.Parameter, method: Callable[[Any], None]) -> None:
    """Call a bound method with the parameter whenever its gradient has been accumulated.

    The method's object is held weakly, because Python cannot collect a cycle through this hook, and
    a worker lives on.
    """
    weak_method = weakref.WeakMethod(method)

    def hook(ready: Tensor) -> None:
        alive = weak_method()
        if alive is not None:
            alive(ready)

    parameter.register_post_accumulate_grad_hook(hook)


@torch.no_grad()
def materialize(decoder: Decoder, device: torch.device, seed: int) -> None:
    """Give a decoder that was built on the meta device its weights.

    A rank holds one whole matrix at a time, and never the whole model.
    """
    decoder.to_empty(device=device)
    decoder.tie_embeddings()
    for parameter, draw in initial_values(decoder, device, seed):
        value = draw()
        if isinstance(parameter, DTensor):
            value = distribute_tensor(
                value, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        local_shard(parameter).copy_(local_shard(value))
        del value


def initial_values(
    decoder: Decoder, device: torch.device, seed: int
) -> Iterator[tuple[nn.Parameter, Callable[[], Tensor]]]:
    """Yield each parameter, with a function that draws its whole, unsharded value."""
    for prefix, part in _named_parts(decoder):
        for path, module in part.named_modules(prefix=prefix):
            # Expert parallelism changes the experts' path, so they go by their layer's.
            draw = partial(_draw, device, seed, prefix if isinstance(module, Experts) else path)
            for name, parameter in module.named_parameters(recurse=False):
                yield parameter, partial(_initial, module, name, parameter.shape, draw, device)


def _named_parts(decoder: Decoder) -> list[tuple[str, nn.Module]]:
    """Return the decoder's ends and layers, under the names that seed their weights.

    The names hold nothing of the wrappers that techniques add, or of where a pipeline was cut.
    """
    parts: list[tuple[str, nn.Module | None]] = [
        ("embedding", decoder.embedding),
        ("positions", decoder.positions),
        ("norm", decoder.norm),
        ("embedding" if decoder.model.tied_embeddings else "head", decoder.head),
    ]
    parts += [(str(layer.number), layer) for layer in decoder.modules_of(Layer)]
    return [(name, part) for name, part in parts if part is not None]


def _draw(device: torch.device, seed: int, path: str, name: str, *shape: int) -> Tensor:
    """Return normal values from a generator that is seeded by the parameter's name."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{path}.{name}".encode(), seed))
    return torch.empty(shape, device=device).normal_(std=INIT_STD, generator=generator)


def _initial(
    module: nn.Module,
    name: str,
    shape: torch.Size,
    draw: Callable[..., Tensor],
    device: torch.device,
) -> Tensor:
    """Return the initial value of one of the module's own parameters."""
    if isinstance(module, AdaptedLinear):
        special = module.initial_value(name, draw)
        if special is not None:
            return special
    if name.endswith("bias"):
        return torch.full(shape, 0.0, device=device)
    if len(shape) == 1:
        return torch.full(shape, 1.0, device=device)
    if not isinstance(module, Experts):
        return draw(name, *shape)
    hidden, width = module.model.hidden, module.model.expert_ffn_hidden
    matrix = torch.empty(shape, device=device)
    for expert, rows in zip(module.shard.experts, matrix.split(hidden), strict=True):
        rows.copy_(draw(f"{name}.{expert}", hidden, width)[:, module.shard.columns(width)])
    return matrix
