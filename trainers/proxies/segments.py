"""A step as a row of segments: each part of the model, forward and backward, and what lies between the passes."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from autotune.schema.run import Run

from ..model import Decoder, Layer
from ..offload.host import Host
from ..parallel.expert import Dispatched
from ..training import Batch, Training

Phase = Literal["build", "forward", "backward", "between", "optimizer"]
Place = int | Literal["embedding", "head"] | None  # a number is a layer's


class Mark(NamedTuple):
    """Where a segment begins."""

    phase: Phase
    place: Place = None


class MarkedTraining(Training):
    """A few layers on a rank that has no peers. It calls `mark` as each segment begins."""

    def __init__(
        self,
        run: Run,
        device: torch.device,
        layers: Collection[int],
        mark: Callable[[Mark], None],
        *,
        uncut: bool = False,
        host: Host | None = None,
    ) -> None:
        super().__init__(run, device, layers=layers, uncut=uncut, host=host)
        self._mark = mark
        for chunk in self.chunks:
            _mark_parts(chunk, mark)
            for each in chunk.each(Dispatched):
                counts = partial(_as_ours, each.mesh.get_local_rank(), each.counts_coming)
                each.counts_coming = counts  # type: ignore[method-assign]

    def forward_backward(self, batch: Batch) -> Tensor:
        loss = super().forward_backward(batch)
        self._mark(Mark("optimizer"))
        return loss


def number_of(maybe_wrapped: nn.Module) -> int:
    return next(each.number for each in maybe_wrapped.modules() if isinstance(each, Layer))


def _as_ours(rank: int, exchange: Callable[[Tensor], Tensor], going_Re: Tensor) -> Tensor:
    """Every peer sends this rank's experts as many tokens as it does itself."""
    exchange(going_Re)  # for the record
    return going_Re[rank].expand_as(going_Re)


def _mark_parts(chunk: Decoder, mark: Callable[[Mark], None]) -> None:
    """Each hook goes before FSDP's, so that a part's gathers and reductions fall in its own segment."""

    def begins(place: Place, *_: object) -> None:
        mark(Mark("forward", place))

    def comes_back_to(place: Place, tensor: Tensor) -> None:
        if tensor.requires_grad:
            tensor.register_hook(lambda _: mark(Mark("backward", place)))

    def ends(place: Place, _: nn.Module, __: object, output: Tensor) -> None:
        comes_back_to(place, output)

    chunk.register_forward_pre_hook(partial(begins, "embedding"), prepend=True)
    if chunk.embedding is not None:
        chunk.embedding.register_forward_hook(partial(ends, "embedding"))
    for layer in chunk.layers:
        layer.register_forward_pre_hook(partial(begins, number_of(layer)), prepend=True)
        layer.register_forward_hook(partial(ends, number_of(layer)), prepend=True)
    if chunk.head is not None:
        chunk.norm.register_forward_pre_hook(partial(begins, "head"), prepend=True)
        chunk.register_forward_hook(partial(ends, "head"), prepend=True)
