"""Tokens are routed at the job's stated imbalance, and rounded to whole tiles if asked."""

from dataclasses import replace

import pytest
import torch

from autotune.schema.routing import EXPERT_TILE, expert_shares, rank_imbalance
from autotune.trainers.blocks.experts import RoutedExperts
from autotune.trainers.blocks.router import Router
from autotune.trainers.routing import imposed_experts
from support.problems import DEEPSEEK


@pytest.mark.parametrize(
    ("experts", "per_token", "imbalance"),
    [(8, 2, 1), (8, 2, 4), (64, 8, 1.3), (6, 5, 1.2), (16, 1, 3)],
)
@pytest.mark.parametrize("start", [0, 3000])
def test_any_stretch_of_positions_has_the_stated_imbalance(experts, per_token, imbalance, start):
    model = replace(DEEPSEEK, experts=experts, experts_per_token=per_token)
    chosen = imposed_experts(model, imbalance, torch.arange(start, start + 1024))
    assert (chosen.diff() > 0).all()
    loads = chosen.flatten().bincount(minlength=experts).double()
    assert loads.max() / loads.mean() == pytest.approx(imbalance, rel=0.02)
    assert (loads / loads.sum()).tolist() == pytest.approx(
        expert_shares(experts, imbalance), abs=0.003
    )
    by_rank = loads.view(2, -1).sum(1)
    assert by_rank.max() / by_rank.mean() == pytest.approx(
        rank_imbalance(experts, imbalance, 2), rel=0.02
    )


def test_imposed_experts_overrule_the_scores_and_the_groups_and_the_router_still_learns():
    torch.manual_seed(0)
    routed, imposed = RoutedExperts(DEEPSEEK), imposed_experts(DEEPSEEK, 2, torch.arange(32))
    for parameter in routed.experts.parameters():
        torch.nn.init.normal_(parameter)
    routed.router.imposed_Sk = imposed
    x = torch.randn(3, 32, DEEPSEEK.hidden)
    counts = routed.router(x.flatten(0, 1)).counts_E
    assert counts.tolist() == (3 * imposed.flatten().bincount()).tolist()
    routed(x).sum().backward()
    assert routed.router.linear.weight.grad.abs().min() > 0


@torch.no_grad()
def test_rounding_moves_each_expert_to_the_nearest_tile_by_its_worst_or_next_best_tokens():
    torch.manual_seed(0)
    router, x = Router(DEEPSEEK), torch.randn(1200, DEEPSEEK.hidden)
    scores, unrounded = router.linear(x).sigmoid(), router(x)
    router.tile = EXPERT_TILE
    rounded = router(x)
    assert rounded.counts_E.tolist() == [
        EXPERT_TILE * round(count / EXPERT_TILE) for count in unrounded.counts_E.tolist()
    ]
    assert set((rounded.counts_E - unrounded.counts_E).sign().tolist()) >= {-1, 1}
    before, after = (
        routes.tokens_N.split(routes.counts_E.tolist()) for routes in (unrounded, rounded)
    )
    for expert, (old, new) in enumerate(zip(before, after, strict=True)):
        old, new = set(old.tolist()), set(new.tolist())
        best_first = scores[:, expert].argsort(descending=True, stable=True).tolist()
        chosen = [token for token in best_first if token in old]
        others = [token for token in best_first if token not in old]
        assert new == set((chosen + others)[: len(new)])
    totals = torch.zeros(len(x)).index_add(0, rounded.tokens_N, rounded.weights_N)[rounded.tokens_N]
    torch.testing.assert_close(totals, torch.full_like(totals, DEEPSEEK.routing_scale))
