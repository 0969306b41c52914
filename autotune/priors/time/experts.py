"""What it costs to take tokens to their experts and back, and to run the experts one by one."""

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.layouts import FUSED_DISPATCHERS, Layouts
from autotune.priors.network import Group
from autotune.priors.rates import Rates
from autotune.priors.time.costs import PassCosts
from autotune.schema.model import Model
from autotune.workload.kernels import ExpertExchange

# A loop finds an expert's tokens, gathers them, runs its MLP, weighs the result and adds it up.
OPERATORS_PER_LOOPED_EXPERT = 12
# What takes the place of `cluster.nic_share` for DeepEP and HybridEP, which drive the NICs from
# their own kernels. The bandwidths in DeepEP's README come to 38-46 GB/s on a wire of 50.
FUSED_NIC_SHARE = 0.9


def exchange_cost(layouts: Layouts, rates: Rates, kernel: ExpertExchange) -> PassCosts:
    """Return the time of the dispatch and the combine, by each recipe's dispatcher."""
    recipes = layouts.recipes
    # In Megatron each of the ranks that split an expert sends its own tokens, and they then gather
    # what arrived. Elsewhere each is sent all of them.
    is_megatron = layouts.problem.framework.layer_library == "transformer_engine"
    gathering_ranks = layouts.expert_tp if is_megatron else np.float64(1)
    gathering = Group(rates, gathering_ranks)
    sent_bytes = kernel.size_bytes / gathering_ranks
    token_bytes = sent_bytes / layouts.problem.model.experts_per_token

    one_way_s = Group(rates, layouts.ep, layouts.expert_tp).all_to_all_s(sent_bytes)
    one_way_s = one_way_s + gathering.ring_s(kernel.size_bytes)
    gathers = recipes.have("moe_dispatcher", "allgather")
    if np.any(gathers):
        ranks = layouts.ep * gathering_ranks
        everyone = Group(rates, ranks, layouts.expert_tp / gathering_ranks)
        one_way_s = np.where(gathers, everyone.ring_s(token_bytes * ranks), one_way_s)
    is_fused = recipes.have("moe_dispatcher", *FUSED_DISPATCHERS)
    if np.any(is_fused):
        fused_s = _fused_dispatch_s(layouts, rates, token_bytes, gathering_ranks)
        one_way_s = np.where(is_fused, fused_s, one_way_s)
    there_and_back = Tally(ep=2 * one_way_s)
    return PassCosts(there_and_back, there_and_back)


def _fused_dispatch_s(
    layouts: Layouts, rates: Rates, token_bytes: Column, copies_on_a_node: Column
) -> Column:
    """Return the time to send each token once to each node, which passes it on to its ranks."""
    model, cluster = layouts.problem.model, rates.cluster
    ranks_on_a_node = np.clip(cluster.linked_devices // layouts.expert_tp, 1, layouts.ep)
    nodes = np.ceil(layouts.ep / ranks_on_a_node)
    across_bytes = token_bytes * _nodes_reached(model, nodes)
    if not rates.nic_is_measured:
        across_bytes = across_bytes * min(1, cluster.nic_share / FUSED_NIC_SHARE)
    ranks_reached = copies_on_a_node * _places_reached(layouts.ep, model.experts_per_token)
    across = Group(rates, nodes, cluster.linked_devices)
    within = Group(rates, ranks_on_a_node * copies_on_a_node, layouts.expert_tp / copies_on_a_node)
    return np.maximum(
        across.all_to_all_s(across_bytes), within.all_to_all_s(token_bytes * ranks_reached)
    )


def _nodes_reached(model: Model, nodes: Column) -> Column:
    """Return how many nodes a token is sent to. Routing by groups of experts puts a cap on it."""
    reached = _places_reached(nodes, model.experts_per_token)
    if not model.routes_by_group:
        return reached
    nodes_of_a_group = np.ceil(nodes / model.expert_groups)
    return np.minimum(reached, model.expert_groups_per_token * nodes_of_a_group)


def _places_reached(places: Column, choices: int) -> Column:
    """Return how many of these places hold at least one of a token's experts, on average."""
    return places * (1 - (1 - 1 / places) ** choices)


def loop_cost(layouts: Layouts, experts: Column) -> PassCosts:
    """Return the operators of a Python loop over so many experts, where a recipe has one."""
    loops = layouts.recipes.have("expert_kernel", "loop")
    forward = Tally(operators=when(loops, experts * OPERATORS_PER_LOOPED_EXPERT))
    return PassCosts(forward, forward * 2)
