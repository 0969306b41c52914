"""The router decides which experts each token goes to, and with what weight."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from autotune.schema.model import Model

# Scores lie between 0 and 1, so these two decide a top-k whatever the other scores are.
RULED_OUT = -1
RULED_IN = 2


class Routes(NamedTuple):
    """Routes list the routed copies of the tokens, sorted by expert."""

    tokens_N: Tensor
    weights_N: Tensor
    counts_E: Tensor


class Router(nn.Module):
    """This is a top-k router, with optional groups of experts and token rounding."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model
        self.linear = nn.Linear(model.hidden, model.experts, model.mlp_bias)
        # If set, each position goes to these experts, whatever its scores are.
        self.imposed_Sk: Tensor | None = None
        self.tile: int | None = None  # each expert's count is rounded to a multiple of it

    def forward(self, x_TD: Tensor, length: int | None = None) -> Routes:
        """Return the tokens' routes.

        `length` is that of the sequences, and is needed if they may be shorter than the job's
        longest.
        """
        model = self.model
        logits_TE = self.linear(x_TD).float()
        scores_TE = logits_TE.sigmoid() if model.router == "sigmoid" else logits_TE.softmax(-1)
        chosen_Tk = self._top_k(scores_TE.detach(), length)
        if self.tile:
            experts_N, tokens_N = _rounded_to_tiles(chosen_Tk, scores_TE.detach(), self.tile)
        else:
            experts_N, copies_N = chosen_Tk.flatten().sort(stable=True)
            tokens_N = copies_N // model.experts_per_token
        weights_N = scores_TE[tokens_N, experts_N]
        if model.normalized_routing:
            totals_T = weights_N.new_full((len(x_TD),), 1e-20).scatter_add(0, tokens_N, weights_N)
            weights_N = weights_N / totals_T[tokens_N]
        # Unlike bincount, this does not make the host wait for the device.
        counts_E = experts_N.new_zeros(model.experts)
        counts_E.scatter_add_(0, experts_N, torch.ones_like(experts_N))
        return Routes(tokens_N, (model.routing_scale * weights_N).to(x_TD.dtype), counts_E)

    def _top_k(self, scores_TE: Tensor, length: int | None) -> Tensor:
        """Return the experts that each token chooses."""
        model = self.model
        if model.routes_by_group:
            # G counts the groups and e the experts in one. A group scores the sum of its best two.
            scores_TGe = scores_TE.unflatten(-1, (model.expert_groups, -1))
            dropped = model.expert_groups - model.expert_groups_per_token
            worst_Tg = scores_TGe.topk(2).values.sum(-1).topk(dropped, largest=False).indices
            worst_Tge = worst_Tg[..., None].expand(-1, -1, scores_TGe.shape[2])
            scores_TE = scores_TGe.scatter(1, worst_Tge, RULED_OUT).flatten(1)
        if self.imposed_Sk is not None:
            imposed_Sk = self.imposed_Sk[:length]
            sequences = len(scores_TE) // len(imposed_Sk)
            scores_TE = scores_TE.scatter(1, imposed_Sk.repeat(sequences, 1), RULED_IN)
        return scores_TE.topk(model.experts_per_token, sorted=False).indices


def _rounded_to_tiles(chosen_Tk: Tensor, scores_TE: Tensor, tile: int) -> tuple[Tensor, Tensor]:
    """Return each routed copy's expert and token, after SonicMoE's token rounding.

    To reach whole tiles, an expert drops its worst tokens, or takes the best of those that did not
    choose it.
    """
    tokens = len(scores_TE)
    is_chosen_TE = torch.zeros_like(scores_TE, dtype=torch.bool).scatter_(1, chosen_Tk, True)
    tiles_E = ((is_chosen_TE.sum(0) + tile // 2) // tile).clamp(max=tokens // tile)
    best_first_ET = (scores_TE + RULED_IN * is_chosen_TE).T.argsort(descending=True, stable=True)
    is_kept_ET = torch.arange(tokens, device=tiles_E.device) < tile * tiles_E[:, None]
    experts_N, places_N = is_kept_ET.nonzero().unbind(1)
    return experts_N, best_first_ET[experts_N, places_N]
