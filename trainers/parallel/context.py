"""Context parallelism as in DeepSpeed-Ulysses: a rank has a stretch of each sequence, and in attention some heads.

Attention so sees whole sequences, and windows and sinks work as they do on one device. Torch's own ring attention has
neither, and does not run on a CPU.
"""

import math

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from ..internals import all_to_all
from ..model import Decoder, Layer


class AcrossContext(nn.Module):
    def __init__(self, core: nn.Module, cp_mesh: DeviceMesh) -> None:
        super().__init__()
        self.core, self.mesh = core, cp_mesh
        self.rank, self.ranks = cp_mesh.get_local_rank(), cp_mesh.size()

    def forward(
        self, q_BSHK: Tensor, k_BSHK: Tensor, v_BSHK: Tensor, sinks_H: Tensor | None
    ) -> Tensor:
        if (
            copies := self.ranks // math.gcd(k_BSHK.shape[2], self.ranks)
        ) > 1:  # every rank needs its queries' keys
            k_BSHK, v_BSHK = (x.repeat_interleave(copies, dim=2) for x in (k_BSHK, v_BSHK))
        by_head = [self._exchange(x, split=2, join=1) for x in (q_BSHK, k_BSHK, v_BSHK)]
        mixed_BSHK = self.core(
            *by_head, None if sinks_H is None else sinks_H.chunk(self.ranks)[self.rank]
        )
        return self._exchange(mixed_BSHK, split=1, join=2)

    def _exchange(self, x_BSHK: Tensor, *, split: int, join: int) -> Tensor:
        by_receiver = x_BSHK.unflatten(split, (self.ranks, -1)).movedim(split, 0).contiguous()
        return all_to_all(by_receiver, self.mesh).movedim(0, join).flatten(join, join + 1)


def apply_cp(decoder: Decoder, cp_mesh: DeviceMesh | None, positions: range) -> None:
    if cp_mesh is not None:
        decoder.first_position = positions.start
        for layer in decoder.each(Layer):
            layer.attention.core = AcrossContext(layer.attention.core, cp_mesh)
