"""Tokens are routed at the job's stated imbalance, and with the recipe's token rounding.

A few steps from random weights say nothing of how a real training's router spreads its tokens. So
each position is assigned its experts, the same in every layout. The router still scores, weighs and
learns.
"""

import torch
from torch import Tensor

from autotune.schema.job import Job
from autotune.schema.model import Model
from autotune.schema.recipe import Recipe
from autotune.schema.routing import EXPERT_TILE, expert_shares

from .blocks.router import Router
from .model import Decoder

POSITION_BITS = 24


def apply_routing(decoder: Decoder, job: Job, recipe: Recipe, positions_S: Tensor) -> None:
    """Set up each router. `positions_S` are those of the tokens that this rank routes."""
    if not decoder.model.experts:
        return
    imposed_Sk = None
    if job.expert_imbalance is not None:
        imposed_Sk = imposed_experts(decoder.model, job.expert_imbalance, positions_S)
    for router in decoder.modules_of(Router):
        router.imposed_Sk = imposed_Sk
        router.tile = EXPERT_TILE if recipe.token_rounding else None


def imposed_experts(model: Model, imbalance: float, positions_S: Tensor) -> Tensor:
    """Return the experts of each position, so that the loads have the given imbalance.

    This is systematic sampling: lay the experts' loads end to end, and take one point in each unit
    of that line. No load is longer than a unit, so a token's experts differ. A position's offset
    within a unit is its bits reversed. That spreads any run of positions evenly, and so gives each
    rank's tokens the stated shares too.
    """
    device = positions_S.device
    bits = torch.arange(POSITION_BITS, device=device)
    reversed_S = ((positions_S[:, None] >> bits & 1) * 0.5 ** (bits + 1).double()).sum(1)
    offsets_S = reversed_S + 0.5 ** (POSITION_BITS + 1)
    shares_E = offsets_S.new_tensor(expert_shares(model.experts, imbalance))
    ends_E = model.experts_per_token * shares_E.cumsum(0)
    points_Sk = offsets_S[:, None] + torch.arange(model.experts_per_token, device=device)
    return torch.searchsorted(ends_E, points_Sk)
