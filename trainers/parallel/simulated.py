"""One device plays the ranks of a ZeRO++ run in turn, so that the gate sees their rounding.

The run's `recipe.shard_group` counts those ranks, and `cluster.devices_per_node` says how many of
them share a node.
"""

from collections.abc import Collection
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.lossy_choices import without_collectives
from autotune.schema.run import Run
from autotune.schema.zeropp import GRADIENT_BITS, WEIGHT_BITS, weight_block

from ..device import DTYPES
from ..training import Batch, Training
from ..weights import local_shard
from .block_codes import rounded
from .quantised import gradient_dtype, gradient_shard, shard_size


class SimulatedRanks(Training):
    """This training has the weights and the gradients of several ranks, and sends nothing."""

    def __init__(self, run: Run, device: torch.device, *, kept_in_bf16: Collection[str]) -> None:
        assert run.recipe.shard_group is not None
        alone = replace(run, recipe=without_collectives(run.recipe))
        super().__init__(alone, device, kept_in_bf16=kept_in_bf16)
        self._ranks = run.recipe.shard_group
        self._nodes = self._ranks // run.problem.cluster.devices_per_node
        self._gathered_dtype = DTYPES[run.recipe.precision]
        self._gradient_dtype = gradient_dtype(run.recipe)

    def forward_backward(self, batch: Batch) -> Tensor:
        """Run each rank's rows on the gathered weights, and return the mean of their losses."""
        assert isinstance(batch, Tensor)
        matrices = [local_shard(weight) for weight in self.decoder.parameters() if weight.ndim > 1]
        masters = [matrix.clone() for matrix in matrices]
        for matrix in matrices:
            matrix.copy_(self._gathered(matrix))
        loss = self._exchange_gradients(batch)
        for matrix, master in zip(matrices, masters, strict=True):
            matrix.copy_(master)
        return loss

    def _exchange_gradients(self, batch: Tensor) -> Tensor:
        """Leave the mean of the ranks' gradients as qgZ would, and return the mean loss."""
        losses = []
        totals: dict[nn.Parameter, Tensor] = {}
        for rows_of_node in batch.chunk(self._nodes):
            node_sums: dict[nn.Parameter, Tensor] = {}
            for rows in rows_of_node.chunk(self._ranks // self._nodes):
                self.decoder.zero_grad()
                losses.append(super().forward_backward(rows))
                for weight in self.decoder.parameters():
                    if weight.grad is not None:
                        self._send(weight, local_shard(weight.grad), node_sums)
            for weight, node_sum in node_sums.items():
                self._send(weight, node_sum, totals)
        for weight, total in totals.items():
            assert weight.grad is not None
            local_shard(weight.grad).copy_(total / self._ranks)
        return torch.stack(losses).mean()

    def _send(self, weight: nn.Parameter, term: Tensor, sums: dict[nn.Parameter, Tensor]) -> None:
        """Add a term to the weight's sum, as it would arrive after one hop."""
        block = gradient_shard(weight.shape, self._ranks).block
        if block and self._nodes > 1:
            term = self._rounded_by_shard(term, block, GRADIENT_BITS, self._gradient_dtype)
        sums[weight] = sums[weight] + term if weight in sums else term.clone()

    def _gathered(self, matrix: Tensor) -> Tensor:
        block = weight_block(shard_size(matrix.shape, self._ranks))
        sent = matrix.to(self._gathered_dtype)
        return self._rounded_by_shard(sent, block, WEIGHT_BITS, torch.half)

    def _rounded_by_shard(
        self, matrix: Tensor, block: int, bits: int, dtype: torch.dtype
    ) -> Tensor:
        """Return the matrix as it would be if each rank's shard had been sent in blocks."""
        padding = self._ranks * shard_size(matrix.shape, self._ranks) - matrix.numel()
        shards_RN = F.pad(matrix.flatten(), (0, padding)).view(self._ranks, -1)
        return rounded(shards_RN, block, bits, dtype).flatten()[: matrix.numel()].view(matrix.shape)
