"""Initial weights that depend on the seed and not on the layout."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from .blocks.experts import Experts
from .model import Decoder, Layer

INIT_STD = 0.02


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@torch.no_grad()
def materialize(decoder: Decoder, device: torch.device, seed: int) -> None:
    """Give a decoder built on the meta device its weights. A rank holds one whole matrix at a time, never the model."""
    decoder.to_empty(device=device)
    decoder.tie_embeddings()

    def drawn(name: str, *shape: int) -> Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode(), seed))
        return torch.empty(shape, device=device).normal_(std=INIT_STD, generator=generator)

    for name, module, parameter in _named_for_any_layout(decoder):
        if parameter.ndim == 1 or name.endswith("bias"):
            local(parameter).fill_(0.0 if name.endswith("bias") else 1.0)
            continue
        if isinstance(module, Experts):
            hidden, width, holding = module.model.hidden, module.model.expert_ffn_hidden, module.holding
            matrix = torch.empty(parameter.shape, device=device)
            for expert, rows in zip(holding.experts, matrix.split(hidden), strict=True):
                rows.copy_(drawn(f"{name}.{expert}", hidden, width)[:, holding.columns(width)])
        else:
            matrix = drawn(name, *parameter.shape)
        if isinstance(parameter, DTensor):
            matrix = distribute_tensor(matrix, parameter.device_mesh, parameter.placements, src_data_rank=None)
        local(parameter).copy_(local(matrix))


def _named_for_any_layout(decoder: Decoder) -> Iterator[tuple[str, nn.Module, nn.Parameter]]:
    """Names that hold nothing of the wrappers that techniques add, or of where a pipeline was cut."""
    head = "embedding" if decoder.model.tied_embeddings else "head"
    ends = [("embedding", decoder.embedding), ("positions", decoder.positions), ("norm", decoder.norm)]
    for prefix, part in [*ends, (head, decoder.head), *((str(each.number), each) for each in decoder.each(Layer))]:
        for path, module in part.named_modules(prefix=prefix) if part is not None else ():
            for name, parameter in module.named_parameters(recurse=False):
                yield f"{prefix if isinstance(module, Experts) else path}.{name}", module, parameter
