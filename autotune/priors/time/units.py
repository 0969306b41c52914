"""A stage's time for one micro-batch is a sum over units: its kinds of layer, and the head."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from autotune.priors.columns import Column, Tally, when
from autotune.priors.holdings import Holding
from autotune.priors.layouts import Layouts
from autotune.priors.rates import achieved_rates
from autotune.priors.techniques import passes_of
from autotune.priors.time.costs import filed_under
from autotune.priors.time.hooks import hook_operators
from autotune.priors.time.layer import LayerCosts
from autotune.schema.cluster import Cluster
from autotune.workload.stack import Layer


class Unit(NamedTuple):
    """A kind of layer, or with no layer the head, on one kind of device."""

    cluster: Cluster
    layer: Layer | None
    quantised: bool = True
    stored: bool = False
    """It stores all its activations, whatever the recipe recomputes elsewhere."""


def unit_counts(
    cluster: Cluster, holdings: Sequence[Holding], has_head: Column
) -> dict[Unit, Column]:
    """Return how many of each unit these layers and perhaps the head come to."""
    counts = {}
    for layer, layers, bf16_layers, stored_layers, stored_bf16_layers in holdings:
        stored_quantised = stored_layers - stored_bf16_layers
        counts[Unit(cluster, layer)] = layers - bf16_layers - stored_quantised
        rarer = {
            (False, False): bf16_layers - stored_bf16_layers,
            (True, True): stored_quantised,
            (False, True): stored_bf16_layers,
        }
        for (quantised, stored), count in rarer.items():
            if np.any(count):
                counts[Unit(cluster, layer, quantised, stored)] = count
    counts[Unit(cluster, layer=None)] = when(has_head, 1)
    return counts


def unit_costs(layouts: Layouts, units: Sequence[Unit]) -> list[Tally]:
    """Return what one micro-batch costs in each unit, over all its passes."""
    passes = passes_of(layouts)

    @cache
    def costs_of_passes(cluster: Cluster, seen_as: Layouts) -> list[LayerCosts]:
        mixed, _ = seen_as.layer_mixes
        return [LayerCosts(mixed, achieved_rates(cluster), one_pass) for one_pass in passes]

    def cost_of(unit: Unit) -> Tally:
        seen_as = layouts.without_recompute if unit.stored else layouts
        _, mixes = seen_as.layer_mixes
        total = Tally()
        for one_pass, costs in zip(passes, costs_of_passes(unit.cluster, seen_as), strict=True):
            if unit.layer is None:
                cost = costs.of_head().take(mixes)
            else:
                cost = costs.of_layer(unit.layer, quantised=unit.quantised).take(mixes)
                cost += {"operators": hook_operators(seen_as, unit.layer)}
            total += filed_under("reference", cost) if one_pass.is_reference else cost
        # The overheads have the whole cluster's slowdown, and not a pool's own.
        own_slowdown = unit.cluster.step_slowdown / layouts.problem.cluster.step_slowdown
        return total if own_slowdown == 1 else total * own_slowdown

    return [cost_of(unit) for unit in units]
