"""Which experts each token goes to, and with what weight."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from autotune.schema.model import Model


class Routes(NamedTuple):
    """One element for each copy of a token, in the order of their experts."""

    tokens_N: Tensor
    weights_N: Tensor
    counts_E: Tensor


class Router(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.linear = nn.Linear(model.hidden, model.experts, model.mlp_bias)
        self.imposed_Sk: Tensor | None = (
            None  # for each position, the experts that overrule the scores' choice
        )
        self.tile: int | None = None  # each expert's count is rounded to a multiple of it

    def forward(self, x_TD: Tensor, length: int | None = None) -> Routes:
        """`length` is that of the sequences, if they may be shorter than the job's longest."""
        model, logits_TE = self.model, self.linear(x_TD).float()
        scores_TE = logits_TE.sigmoid() if model.router == "sigmoid" else logits_TE.softmax(-1)
        chosen_Tk = self._top_k(scores_TE.detach(), length)
        if self.tile:
            experts_N, tokens_N = _rounded(chosen_Tk, scores_TE.detach(), self.tile)
        else:
            experts_N, copies_N = chosen_Tk.flatten().sort(stable=True)
            tokens_N = copies_N // model.experts_per_token
        weights_N = scores_TE[tokens_N, experts_N]
        if model.normalized_routing:
            totals_T = weights_N.new_full((len(x_TD),), 1e-20).scatter_add(0, tokens_N, weights_N)
            weights_N = weights_N / totals_T[tokens_N]
        # Unlike bincount, this does not make the host wait for the device.
        counts_E = experts_N.new_zeros(model.experts).scatter_add_(
            0, experts_N, torch.ones_like(experts_N)
        )
        return Routes(tokens_N, (model.routing_scale * weights_N).to(x_TD.dtype), counts_E)

    def _top_k(self, scores_TE: Tensor, length: int | None) -> Tensor:
        """Scores lie between 0 and 1, so -1 rules an expert out and 2 rules it in."""
        model = self.model
        if model.routes_by_group:
            groups_TG_ = scores_TE.unflatten(-1, (model.expert_groups, -1))
            ruled_out = model.expert_groups - model.expert_groups_per_token
            worst_Tg = groups_TG_.topk(2).values.sum(-1).topk(ruled_out, largest=False).indices
            scores_TE = groups_TG_.scatter(
                1, worst_Tg[..., None].expand(-1, -1, groups_TG_.shape[2]), -1
            ).flatten(1)
        if self.imposed_Sk is not None:
            imposed_Sk = self.imposed_Sk[:length]
            scores_TE = scores_TE.scatter(
                1, imposed_Sk.repeat(len(scores_TE) // len(imposed_Sk), 1), 2
            )
        return scores_TE.topk(model.experts_per_token, sorted=False).indices


def _rounded(chosen_Tk: Tensor, scores_TE: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """SonicMoE's token rounding: an expert drops its worst tokens, or takes the best that did not choose it."""
    tokens = len(scores_TE)
    is_chosen_TE = torch.zeros_like(scores_TE, dtype=torch.bool).scatter_(1, chosen_Tk, True)
    tiles_E = ((is_chosen_TE.sum(0) + tile // 2) // tile).clamp(max=tokens // tile)
    best_first_ET = (scores_TE + 2 * is_chosen_TE).T.argsort(descending=True, stable=True)
    experts_N, places_N = (
        (torch.arange(tokens, device=tiles_E.device) < tile * tiles_E[:, None]).nonzero().unbind(1)
    )
    return experts_N, best_first_ET[experts_N, places_N]
