"""What a GPU's driver and torch's caching allocator take beside the live tensors.

A trace replays its allocations through a model of the allocator. That is too slow for millions of
recipes, so the reserve is a weighted sum here, which scripts/fit_allocator.py fits to such replays.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, when
from autotune.priors.layouts import Layouts
from autotune.priors.memory.activations import StageActivations
from autotune.priors.memory.state import State
from autotune.schema.cluster import Cluster
from autotune.schema.units import GIB


class Shares(NamedTuple):
    """The share of each cause's bytes that the allocator reserves beyond the live tensors."""

    most: Mapping[str, float]
    """With memory to spare."""
    least: Mapping[str, float]
    """When memory is so short that it keeps emptying its cache."""


# Printed by scripts/fit_allocator.py, for `framework.expandable_segments` off and on.
SHARES = {
    False: Shares(
        most={"fixed": 0.29, "live": 0.04, "gradients": 0.461, "logits": 0.089, "gathered": 1.062},
        least={"fixed": 0.185, "live": 0.012, "logits": 0.125, "layer": 0.205},
    ),
    True: Shares(
        most={"fixed": 0.122, "live": 0.007, "gradients": 0.491, "logits": 0.165, "gathered": 0.89},
        least={"fixed": 0.097},
    ),
}

# The context, and what NCCL adds to it. They are assumed, within the ranges that Stas Bekman's
# Machine Learning Engineering Open Book gives.
CONTEXT_BYTES = 0.5 * GIB
COLLECTIVES_BYTES = 0.6 * GIB
PROCESS_GROUP_BYTES = 0.4 * GIB
# The driver keeps about this share of the memory, which nvidia-smi is taken not to count as used.
DRIVER_SHARE = 0.006
# A limit of a few GiB is a cap on a larger card, whose context lies outside it.
MOST_OUTSIDE_SHARE = 0.1


def causes_of_reserve(
    held: StageActivations, state: State, allocated_bytes: Column
) -> dict[str, Column]:
    """Return the sizes that the reserve grows with."""
    stage = held.stage
    return {
        # Each pool of each stream has a segment that is only partly used.
        "fixed": GIB,
        # Any segment may end in a rest that is too small for the next tensor.
        "live": allocated_bytes,
        # Gradients that each step makes anew seldom fit the blocks that activations have left.
        "gradients": when(state.frees_gradients, state.gradients),
        # Smaller tensors settle in the logits' huge blocks, and the next logits need new ones.
        "logits": when(stage.last, held.activations.loss),
        # A layer's temporaries leave holes between the tensors that stay.
        "layer": held.one_layer + held.in_backward,
        # Weights are gathered, and their gradients reduced, on streams with caches of their own.
        "gathered": when(stage.layouts.sharding.stores_shards, stage.largest_layer_bytes),
    }


def estimated_reserve(
    held: StageActivations, state: State, allocated_bytes: Column
) -> tuple[Column, Column]:
    """Return the most and the least that the allocator reserves beyond the live tensors."""
    problem = held.stage.layouts.problem
    if problem.cluster.platform == "cpu":
        return 0.0, 0.0
    causes = causes_of_reserve(held, state, allocated_bytes)
    most_bytes, least_bytes = (
        sum(share * causes[name] for name, share in shares.items())
        for shares in SHARES[problem.framework.expandable_segments]
    )
    return np.maximum(most_bytes, least_bytes), least_bytes


def capacity_bytes(layouts: Layouts, cluster: Cluster) -> Column:
    """Return what the allocator can have, once the driver and the collectives have their share."""
    if cluster.platform == "cpu":
        return float(cluster.memory_bytes)
    outside_bytes = context_bytes(layouts, cluster) + DRIVER_SHARE * cluster.memory_bytes
    most_outside_bytes = MOST_OUTSIDE_SHARE * cluster.memory_bytes
    return cluster.memory_bytes - np.minimum(outside_bytes, most_outside_bytes)


def context_bytes(layouts: Layouts, cluster: Cluster) -> Column:
    """Return what nvidia-smi shows as used beside the memory that torch has reserved."""
    if cluster.platform == "cpu":
        return 0.0
    if layouts.problem.cluster.devices == 1:
        return CONTEXT_BYTES
    degrees = (layouts.peers, layouts.tp, layouts.cp, layouts.pp, layouts.ep)
    process_groups = sum(degree > 1 for degree in degrees)
    return CONTEXT_BYTES + COLLECTIVES_BYTES + PROCESS_GROUP_BYTES * process_groups
