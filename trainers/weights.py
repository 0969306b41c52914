"""Initial weights that depend on the seed and not on the layout."""

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from .model import Decoder

INIT_STD = 0.02


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, sharing its memory."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


@torch.no_grad()
def materialize(decoder: Decoder, device: torch.device, seed: int) -> None:
    """Give a decoder built on the meta device its weights. A rank holds one whole matrix at a time, never the model."""
    decoder.to_empty(device=device)
    decoder.tie_embeddings()
    generator = torch.Generator(device).manual_seed(seed)
    for name, parameter in decoder.named_parameters():
        if parameter.ndim == 1:
            local(parameter).fill_(0.0 if name.endswith("bias") else 1.0)
            continue
        matrix = torch.empty(parameter.shape, device=device).normal_(std=INIT_STD, generator=generator)
        if isinstance(parameter, DTensor):
            matrix = distribute_tensor(matrix, parameter.device_mesh, parameter.placements, src_data_rank=None)
        local(parameter).copy_(local(matrix))
