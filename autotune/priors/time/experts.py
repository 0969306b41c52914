"""What it costs to take tokens to their experts and back, and to run the experts one by one."""

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.layouts import FUSED_DISPATCHERS, Layouts
from autotune.priors.network import Group
from autotune.priors.rates import Rates
from autotune.priors.time.costs import PassCosts
from autotune.workload.kernels import ExpertExchange

# A loop finds an expert's tokens, gathers them, runs its MLP, weighs the result and adds it up.
OPERATORS_PER_LOOPED_EXPERT = 12


def exchange_cost(layouts: Layouts, rates: Rates, kernel: ExpertExchange) -> PassCosts:
    """Return the time of the dispatch and the combine, by each recipe's dispatcher."""
    recipes, group = layouts.recipes, Group(rates, layouts.ep, layouts.expert_tp)
    token_bytes = kernel.size_bytes / layouts.problem.model.experts_per_token
    one_way_s = group.all_to_all_s(kernel.size_bytes)
    gathers = recipes.have("moe_dispatcher", "allgather")
    if np.any(gathers):
        one_way_s = np.where(gathers, group.ring_s(token_bytes * layouts.ep), one_way_s)
    is_fused = recipes.have("moe_dispatcher", *FUSED_DISPATCHERS)
    if np.any(is_fused):
        one_way_s = np.where(is_fused, _fused_dispatch_s(layouts, rates, token_bytes), one_way_s)
    there_and_back = Tally(ep=2 * one_way_s)
    return PassCosts(there_and_back, there_and_back)


def _fused_dispatch_s(layouts: Layouts, rates: Rates, token_bytes: Column) -> Column:
    """Return the time to send each token once to each node, which passes it on to its ranks."""
    linked_devices, choices = rates.cluster.linked_devices, layouts.problem.model.experts_per_token
    ranks_on_a_node = np.clip(linked_devices // layouts.expert_tp, 1, layouts.ep)
    nodes = np.ceil(layouts.ep / ranks_on_a_node)
    across = Group(rates, nodes, linked_devices)
    within = Group(rates, ranks_on_a_node, layouts.expert_tp)
    return np.maximum(
        across.all_to_all_s(token_bytes * _places_reached(nodes, choices)),
        within.all_to_all_s(token_bytes * _places_reached(layouts.ep, choices)),
    )


def _places_reached(places: Column, choices: int) -> Column:
    """Return how many of these places hold at least one of a token's experts, on average."""
    return places * (1 - (1 - 1 / places) ** choices)


def loop_cost(layouts: Layouts, experts: Column) -> PassCosts:
    """Return the operators of a Python loop over so many experts, where a recipe has one."""
    loops = layouts.recipes.have("expert_kernel", "loop")
    forward = Tally(operators=when(loops, experts * OPERATORS_PER_LOOPED_EXPERT))
    return PassCosts(forward, forward * 2)
