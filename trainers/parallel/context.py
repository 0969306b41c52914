"""Context parallelism works as in DeepSpeed-Ulysses.

A rank has a stretch of each sequence, and trades it for some of the heads during attention.
Attention so sees whole sequences, and windows and sinks work as they do on one device. Torch's own
ring attention has neither, and does not run on a CPU.
"""

import math

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..internals.collectives import all_to_all
from ..model import Decoder, Layer


class ContextParallelAttention(nn.Module):
    """This wrapper runs core attention on whole sequences, for this rank's share of the heads."""

    def __init__(self, core: nn.Module, cp_mesh: DeviceMesh) -> None:
        super().__init__()
        self.core = core
        self.mesh = cp_mesh
        self.rank, self.ranks = cp_mesh.get_local_rank(), cp_mesh.size()

    def forward(
        self, q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, sinks_H: Tensor | None
    ) -> Tensor:
        """Return attention's output for this rank's stretch of the sequences."""
        # Every rank needs its queries' keys, so KV heads that do not divide evenly are repeated.
        copies = self.ranks // math.gcd(k_BSHK.shape[2], self.ranks)
        if copies > 1:
            k_BSHK, v_BSHK = (x.repeat_interleave(copies, dim=2) for x in (k_BSHK, v_BSHK))
        by_head = [self._exchange(x, split=2, join=1) for x in (q_BSHK, k_BSHK, v_BSHK)]
        if sinks_H is not None:
            sinks_H = sinks_H.chunk(self.ranks)[self.rank]
        mixed_BSHK = self.core(*by_head, sinks_H)
        return self._exchange(mixed_BSHK, split=1, join=2)

    def _exchange(self, x_BSHK: Tensor, *, split: int, join: int) -> Tensor:
        """Scatter one dimension over the ranks, and gather another from them."""
        by_receiver = x_BSHK.unflatten(split, (self.ranks, -1)).movedim(split, 0).contiguous()
        return all_to_all(by_receiver, self.mesh).movedim(0, join).flatten(join, join + 1)


def apply_cp(decoder: Decoder, cp_mesh: DeviceMesh | None, positions: range) -> None:
    """Make the decoder work on these positions of each sequence, if there is a cp mesh."""
    if cp_mesh is None:
        return
    decoder.first_position = positions.start
    for layer in decoder.modules_of(Layer):
        layer.attention.core = ContextParallelAttention(layer.attention.core, cp_mesh)
