"""A mixture of experts: no token is dropped, and all the experts' matmuls are one grouped matmul."""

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


class Holding(NamedTuple):
    """Which of a layer's experts a module has, and which of the equal parts of their width."""

    experts: range
    part: int = 0
    parts: int = 1

    def columns(self, width: int) -> slice:
        return slice(width * self.part // self.parts, width * (self.part + 1) // self.parts)


class Experts(nn.Module):
    """Each weight stacks the experts' D x F matrices by rows, so that FSDP can shard it evenly however few they are."""

    def __init__(self, model: Model, holding: Holding | None = None) -> None:
        super().__init__()
        self.model, self.holding = model, holding or Holding(range(model.experts))

        def stacked(rows: int, width: int, *, present: bool = True) -> nn.Parameter | None:
            whole = torch.zeros(len(self.holding.experts) * rows, width)
            return nn.Parameter(whole[:, self.holding.columns(width)].clone()) if present else None

        hidden, width, biased = model.hidden, model.expert_ffn_hidden, model.mlp_bias
        self.gate = stacked(hidden, width, present=model.gated_mlp)
        self.up = stacked(hidden, width)
        self.down = stacked(hidden, width)
        self.gate_bias = stacked(1, width, present=biased and model.gated_mlp)
        self.up_bias = stacked(1, width, present=biased)
        self.down_bias = stacked(1, hidden, present=biased)
        self.activation = Activation(model)
        self.linear: Callable[[Tensor, Tensor], Tensor] | None = (
            None  # for each expert, in place of the grouped matmul
        )

    def forward(self, x_ND: Tensor, counts_E: Tensor) -> Tensor:
        """With a part of the width, the result is that part's term of the sum."""
        assert self.up is not None and self.down is not None
        hidden = self.model.hidden
        shape, mine = (len(counts_E), hidden, -1), self.holding.columns(hidden)
        down_bias = (
            None
            if self.down_bias is None
            else F.pad(self.down_bias, (mine.start, hidden - mine.stop))
        )
        grouped = partial(self._grouped, counts_E, self.linear and counts_E.tolist())
        gate_NF = (
            None if self.gate is None else grouped(x_ND, self.gate.view(shape), self.gate_bias)
        )
        wide_NF = self.activation(gate_NF, grouped(x_ND, self.up.view(shape), self.up_bias))
        return grouped(wide_NF, self.down.view(shape).transpose(1, 2), down_bias)

    def _grouped(
        self,
        counts_E: Tensor,
        counts: list[int] | None,
        x_Ni: Tensor,
        weights_Eio: Tensor,
        biases_Eo: Tensor | None,
    ) -> Tensor:
        """`counts` are given if the host has already waited for them."""
        aligned = all(
            size * x_Ni.itemsize % ROW_ALIGNMENT_BYTES == 0 for size in weights_Eio.shape[1:]
        )
        if len(x_Ni) and aligned and self.linear is None:
            out_No = F.grouped_mm(x_Ni, weights_Eio, offs=counts_E.cumsum(0, dtype=torch.int32))
        else:
            linear, each = (
                self.linear or F.linear,
                zip(x_Ni.split(counts or counts_E.tolist()), weights_Eio, strict=True),
            )
            out_No = torch.cat(
                [linear(rows, weight.T) if len(rows) else rows @ weight for rows, weight in each]
            )
        return (
            out_No
            if biases_Eo is None
            else out_No + biases_Eo.repeat_interleave(counts_E, 0, output_size=len(x_Ni))
        )


class Routed(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.router = Router(model)
        self.experts: nn.Module = Experts(model)

    def forward(self, x_BSD: Tensor) -> Tensor:
        x_TD = x_BSD.flatten(0, 1)
        tokens_N, weights_N, counts_E = self.router(x_TD, x_BSD.shape[1])
        out_ND = self.experts(x_TD.index_select(0, tokens_N), counts_E) * weights_N[:, None]
        return (
            torch.zeros_like(x_TD)
            .scatter_add_(0, tokens_N[:, None].expand_as(out_ND), out_ND)
            .view_as(x_BSD)
        )


class SparseMLP(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.routed = Routed(model)
        self.shared = (
            MLP(model, model.shared_expert_ffn_hidden) if model.shared_expert_ffn_hidden else None
        )

    def forward(self, x_BSD: Tensor) -> Tensor:
        out_BSD: Tensor = self.routed(x_BSD)
        return out_BSD if self.shared is None else out_BSD + self.shared(x_BSD)
