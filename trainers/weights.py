"""Initial weights that depend on the seed and not on the layout."""

import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .adapters.lora import Adapted
from .blocks.experts import Experts
from .model import Decoder, Layer

INIT_STD = 0.02


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def on_gradient(parameter: nn.Parameter, method: Callable[[Any], None]) -> None:
    """The method's object is held weakly. Python cannot collect a cycle through this hook, and a worker lives on."""
    weak = weakref.WeakMethod(method)
    parameter.register_post_accumulate_grad_hook(
        lambda its: alive(its) if (alive := weak()) else None
    )


@torch.no_grad()
def materialize(decoder: Decoder, device: torch.device, seed: int) -> None:
    """Give a decoder built on the meta device its weights. A rank holds one whole matrix at a time, never the model."""
    decoder.to_empty(device=device)
    decoder.tie_embeddings()
    for parameter, draw in initial_values(decoder, device, seed):
        value = draw()
        if isinstance(parameter, DTensor):
            value = distribute_tensor(
                value, parameter.device_mesh, parameter.placements, src_data_rank=None
            )
        local(parameter).copy_(local(value))
        del value


def initial_values(
    decoder: Decoder, device: torch.device, seed: int
) -> Iterator[tuple[nn.Parameter, Callable[[], Tensor]]]:
    """Each parameter, with a function that draws the whole of it.

    It goes by names that hold nothing of the wrappers that techniques add, or of where a pipeline was cut.
    """
    head = "embedding" if decoder.model.tied_embeddings else "head"
    ends = [
        ("embedding", decoder.embedding),
        ("positions", decoder.positions),
        ("norm", decoder.norm),
    ]
    for prefix, part in [
        *ends,
        (head, decoder.head),
        *((str(each.number), each) for each in decoder.each(Layer)),
    ]:
        for path, module in part.named_modules(prefix=prefix) if part is not None else ():
            drawn = partial(_drawn, device, seed, prefix if isinstance(module, Experts) else path)
            for name, parameter in module.named_parameters(recurse=False):
                yield parameter, partial(_initial, module, name, parameter.shape, drawn, device)


def _drawn(device: torch.device, seed: int, path: str, name: str, *shape: int) -> Tensor:
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{path}.{name}".encode(), seed))
    return torch.empty(shape, device=device).normal_(std=INIT_STD, generator=generator)


def _initial(
    module: nn.Module,
    name: str,
    shape: torch.Size,
    drawn: Callable[..., Tensor],
    device: torch.device,
) -> Tensor:
    if isinstance(module, Adapted) and (special := module.initial(name, drawn)) is not None:
        return special
    if len(shape) == 1 or name.endswith("bias"):
        return torch.full(shape, 0.0 if name.endswith("bias") else 1.0, device=device)
    if not isinstance(module, Experts):
        return drawn(name, *shape)
    hidden, width, holding = module.model.hidden, module.model.expert_ffn_hidden, module.holding
    matrix = torch.empty(shape, device=device)
    for expert, rows in zip(holding.experts, matrix.split(hidden), strict=True):
        rows.copy_(drawn(f"{name}.{expert}", hidden, width)[:, holding.columns(width)])
    return matrix
