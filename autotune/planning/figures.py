"""Read the figure of a cluster that a what-if lists, and tell its own value from the others."""

import math
from collections.abc import Sequence
from dataclasses import replace

from autotune.inputs.config.keys import SIZE_FIGURES, TIER_KEY
from autotune.schema.cluster import Cluster

# A data sheet's 80GiB is 79.65 GiB to the driver.
SAME_FIGURE = 0.01


def figure_of(cluster: Cluster, key: str) -> float | None:
    """Return the figure that a setting names, or None if it is unknown or differs among pools."""
    if cluster.pools and not key.startswith("cluster.pool_link"):
        figures = {figure_of(pool, key) for pool in cluster.pools}
        return figures.pop() if len(figures) == 1 else None
    if of_tier := TIER_KEY.fullmatch(key):
        for tier in cluster.host_tiers:
            if tier.name == of_tier["tier"]:
                return tier.capacity_bytes if is_size(key) else tier.gb_per_s
        return None
    if key == "cluster.link_domain":
        return cluster.link_domain or cluster.devices_per_node
    name = key.removeprefix("cluster.")
    figure: float | None = getattr(cluster, f"{name}_bytes" if is_size(key) else name)
    return figure


def is_size(key: str) -> bool:
    """Return whether the figure is a number of bytes."""
    return key.rpartition(".")[2] in (*SIZE_FIGURES, "capacity")


def has_own_figure(cluster: Cluster, own: Cluster | None, key: str) -> bool:
    """Return whether the cluster's figure is that of `own`, which its preset or file gives."""
    figure = figure_of(cluster, key)
    own_figure = figure_of(own, key) if own else None
    if figure is None or own_figure is None:
        return False
    return math.isclose(figure, own_figure, rel_tol=SAME_FIGURE)


def own_cluster(cluster: Cluster, references: Sequence[Cluster]) -> Cluster | None:
    """Return the cluster with its own figures, if it is among the references at any size."""
    for reference in references:
        if kind_of(reference) == kind_of(cluster):
            return replace(reference, devices=cluster.devices)
    return None


def kind_of(cluster: Cluster) -> str:
    """Return what tells a cluster from the others of a plan, apart from its size and figures."""
    if cluster.pools:
        return cluster.label
    return f"{cluster.device} ({cluster.name})" if cluster.name else cluster.device
