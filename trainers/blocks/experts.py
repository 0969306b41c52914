"""This mixture of experts drops no token, and runs all its experts in one grouped matmul."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from autotune.schema.model import Model

from .mlp import MLP, Activation
from .router import Router

ROW_ALIGNMENT_BYTES = 16  # of torch's grouped matmul


class ExpertShard(NamedTuple):
    """This says which experts a rank holds, and which of the equal parts of their width."""

    experts: range
    part: int = 0
    parts: int = 1

    def columns(self, width: int) -> slice:
        """Return this part's columns of a matrix of the given width."""
        return slice(width * self.part // self.parts, width * (self.part + 1) // self.parts)


class Experts(nn.Module):
    """These are the MLPs of a layer's experts, or a rank's shard of them.

    Each weight stacks the experts' D x F matrices by rows, so that FSDP can shard it evenly however
    few the experts are.
    """

    def __init__(self, model: Model, shard: ExpertShard | None = None) -> None:
        super().__init__()
        self.model = model
        self.shard = shard or ExpertShard(range(model.experts))

        def stacked(rows: int, width: int) -> nn.Parameter:
            whole = torch.zeros(len(self.shard.experts) * rows, width)
            return nn.Parameter(whole[:, self.shard.columns(width)].clone())

        hidden, width = model.hidden, model.expert_ffn_hidden
        self.gate = stacked(hidden, width) if model.gated_mlp else None
        self.up = stacked(hidden, width)
        self.down = stacked(hidden, width)
        self.gate_bias = stacked(1, width) if model.mlp_bias and model.gated_mlp else None
        self.up_bias = stacked(1, width) if model.mlp_bias else None
        self.down_bias = stacked(1, hidden) if model.mlp_bias else None
        self.activation = Activation(model)
        # If set, this runs once for each expert in place of the grouped matmul.
        self.linear: Callable[[Tensor, Tensor], Tensor] | None = None

    def forward(self, x_ND: Tensor, counts_E: Tensor) -> Tensor:
        """Return the outputs for tokens that are sorted by expert, with `counts_E` for each.

        With a part of the width, the result is that part's term of the sum.
        """
        hidden = self.model.hidden
        by_expert = (len(counts_E), hidden, -1)
        down_bias = None
        if self.down_bias is not None:
            columns = self.shard.columns(hidden)
            down_bias = F.pad(self.down_bias, (columns.start, hidden - columns.stop))
        counts = None if self.linear is None else counts_E.tolist()
        grouped = partial(self._grouped_linear, counts_E, counts)

        gate_NF = None
        if self.gate is not None:
            gate_NF = grouped(x_ND, self.gate.view(by_expert), self.gate_bias)
        wide_NF = self.activation(gate_NF, grouped(x_ND, self.up.view(by_expert), self.up_bias))
        return grouped(wide_NF, self.down.view(by_expert).transpose(1, 2), down_bias)

    def _grouped_linear(
        self,
        counts_E: Tensor,
        counts: list[int] | None,
        x_Ni: Tensor,
        weights_Eio: Tensor,
        biases_Eo: Tensor | None,
    ) -> Tensor:
        """Return each token times its expert's matrix, plus the bias.

        `counts` repeats `counts_E` if the host has already waited for its values.
        """
        sides_bytes = [side * x_Ni.itemsize for side in weights_Eio.shape[1:]]
        is_aligned = all(side_bytes % ROW_ALIGNMENT_BYTES == 0 for side_bytes in sides_bytes)
        if len(x_Ni) and is_aligned and self.linear is None:
            out_No = F.grouped_mm(x_Ni, weights_Eio, offs=counts_E.cumsum(0, dtype=torch.int32))
        else:
            out_No = self._expert_by_expert(x_Ni, weights_Eio, counts or counts_E.tolist())
        if biases_Eo is None:
            return out_No
        return out_No + biases_Eo.repeat_interleave(counts_E, 0, output_size=len(x_Ni))

    def _expert_by_expert(self, x_Ni: Tensor, weights_Eio: Tensor, counts: list[int]) -> Tensor:
        linear = self.linear or F.linear
        outputs = [
            linear(rows, weight_io.T) if len(rows) else rows @ weight_io
            for rows, weight_io in zip(x_Ni.split(counts), weights_Eio, strict=True)
        ]
        return torch.cat(outputs)


class RoutedExperts(nn.Module):
    """This is a router together with the experts that it chooses among."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.router = Router(model)
        self.experts: nn.Module = Experts(model)

    def forward(self, x_BSD: Tensor) -> Tensor:
        """Return each token's weighted sum of its experts' outputs."""
        x_TD = x_BSD.flatten(0, 1)
        tokens_N, weights_N, counts_E = self.router(x_TD, x_BSD.shape[1])
        out_ND = self.experts(x_TD.index_select(0, tokens_N), counts_E) * weights_N[:, None]
        out_TD = torch.zeros_like(x_TD)
        out_TD.scatter_add_(0, tokens_N[:, None].expand_as(out_ND), out_ND)
        return out_TD.view_as(x_BSD)


class SparseMLP(nn.Module):
    """This takes the place of a layer's MLP: routed experts and an optional shared one."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.routed = RoutedExperts(model)
        shared_width = model.shared_expert_ffn_hidden
        self.shared = MLP(model, shared_width) if shared_width else None

    def forward(self, x_BSD: Tensor) -> Tensor:
        """Return the routed experts' output plus the shared expert's."""
        out_BSD: Tensor = self.routed(x_BSD)
        return out_BSD if self.shared is None else out_BSD + self.shared(x_BSD)
