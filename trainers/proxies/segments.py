"""A proxy sees a step as a row of segments.

Each part of the model has one in forward and one in backward, and others lie between the passes.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from autotune.schema.run import Run

from ..model import Decoder, Layer
from ..offload.host import Host
from ..parallel.expert import DispatchedExperts
from ..training import Batch, Training

SegmentPhase = Literal["build", "forward", "backward", "between", "optimizer"]
Place = int | Literal["embedding", "head"] | None  # a number is a layer's


class Mark(NamedTuple):
    """A mark says that a segment begins."""

    phase: SegmentPhase
    place: Place = None


class MarkedTraining(Training):
    """This trains a few layers without peers, and calls `mark` as each segment begins."""

    def __init__(
        self,
        run: Run,
        device: torch.device,
        layers: Collection[int],
        mark: Callable[[Mark], None],
        *,
        without_pipeline: bool = False,
        host: Host | None = None,
    ) -> None:
        super().__init__(run, device, layers=layers, without_pipeline=without_pipeline, host=host)
        self._mark = mark
        for chunk in self.chunks:
            _mark_parts(chunk, mark)
            for experts in chunk.modules_of(DispatchedExperts):
                rank = experts.mesh.get_local_rank()
                mirrored = partial(_mirrored_counts, rank, experts.exchange_counts)
                experts.exchange_counts = mirrored  # type: ignore[method-assign]

    def forward_backward(self, batch: Batch) -> Tensor:
        """Run the micro-batches, and then mark the optimizer's segment."""
        loss = super().forward_backward(batch)
        self._mark(Mark("optimizer"))
        return loss


def number_of(maybe_wrapped: nn.Module) -> int:
    """Return a layer's number in the whole model, however the layer has been wrapped."""
    return next(module.number for module in maybe_wrapped.modules() if isinstance(module, Layer))


def _mirrored_counts(
    rank: int, exchange: Callable[[Tensor], Tensor], outgoing_Re: Tensor
) -> Tensor:
    """Return the counts if every peer sent this rank's experts what it does itself."""
    exchange(outgoing_Re)  # so that the collective is logged
    return outgoing_Re[rank].expand_as(outgoing_Re)


def _mark_parts(chunk: Decoder, mark: Callable[[Mark], None]) -> None:
    """Hook the chunk's embedding, layers and head, so that each marks its segments.

    Each hook goes before FSDP's, so that a part's gathers and reductions fall in its own segment.
    """

    def begins(place: Place, *_: object) -> None:
        mark(Mark("forward", place))

    def ends(place: Place, _: nn.Module, __: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda _: mark(Mark("backward", place)))

    chunk.register_forward_pre_hook(partial(begins, "embedding"), prepend=True)
    if chunk.embedding is not None:
        chunk.embedding.register_forward_hook(partial(ends, "embedding"))
    for layer in chunk.layers:
        layer.register_forward_pre_hook(partial(begins, number_of(layer)), prepend=True)
        layer.register_forward_hook(partial(ends, number_of(layer)), prepend=True)
    if chunk.head is not None:
        chunk.norm.register_forward_pre_hook(partial(begins, "head"), prepend=True)
        chunk.register_forward_hook(partial(ends, "head"), prepend=True)
