"""This stands in for DDP in a proxy, since torch's needs peers and real tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

BUCKET_BYTES = 25 * 2**20  # DDP's default


class Replica(nn.Module):
    """Like DDP, it copies gradients to buckets that it keeps, sums those, and copies back."""

    def __init__(self, module: nn.Module, **_: Any) -> None:
        super().__init__()
        self.module = module
        self._is_syncing = True
        self._ready: list[Tensor] = []
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        self.buckets = trained[0].new_empty(sum(weight.numel() for weight in trained))
        for weight in trained:
            weight.register_post_accumulate_grad_hook(self._note_ready)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model."""
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Only accumulate gradients in the block."""
        self._is_syncing = False
        try:
            yield
        finally:
            self._is_syncing = True

    def reduce_ready(self) -> None:
        """Sum the gradients that are ready. A proxy calls it as each part of the model ends."""
        if not self._ready:
            return
        gradients, self._ready = self._ready, []
        sizes = [gradient.numel() for gradient in gradients]
        bucket = self.buckets[: sum(sizes)]
        views = list(map(Tensor.view_as, bucket.split(sizes), gradients))
        with torch.no_grad():
            for view, gradient in zip(views, gradients, strict=True):
                view.copy_(gradient)
            dist.all_reduce(bucket)
            for view, gradient in zip(views, gradients, strict=True):
                gradient.copy_(view)

    def _note_ready(self, weight: Tensor) -> None:
        if self._is_syncing and weight.grad is not None:
            self._ready.append(weight.grad)
            if sum(gradient.nbytes for gradient in self._ready) >= BUCKET_BYTES:
                self.reduce_ready()
