"""What a GPU's driver and torch's caching allocator take beside the live tensors."""

import numpy as np

from autotune.priors.columns import Column
from autotune.priors.layouts import Layouts
from autotune.schema.cluster import Cluster
from autotune.schema.units import GIB

# The allocator's reserve, as a share of all live tensors and of those that come and go.
LASTING_RESERVE = 0.02
TRANSIENT_RESERVE = 0.10
# The share of that reserve which it cannot give back when memory runs short. It is assumed.
PINNED_SHARE = 0.4


def reserve_bytes(cluster: Cluster, allocated_bytes: Column, transient_bytes: Column) -> Column:
    """Return what the allocator reserves beyond the live tensors, if there is memory to spare."""
    if cluster.platform == "cpu":
        return 0.0
    return LASTING_RESERVE * allocated_bytes + TRANSIENT_RESERVE * transient_bytes


def capacity_bytes(layouts: Layouts, cluster: Cluster) -> Column:
    """Return what the allocator can have, once the driver and the collectives have their share."""
    if cluster.platform == "cpu":
        return float(cluster.memory_bytes)
    degrees = (layouts.peers, layouts.tp, layouts.cp, layouts.pp, layouts.ep)
    process_groups = sum(degree > 1 for degree in degrees)
    runtime_gib = 1.1 if cluster.devices > 1 else 0.5
    context_bytes = GIB * (runtime_gib + 0.4 * process_groups) + 0.006 * cluster.memory_bytes
    # A limit of a few GiB is a cap on a larger card, whose context lies outside it.
    return cluster.memory_bytes - np.minimum(context_bytes, 0.1 * cluster.memory_bytes)
