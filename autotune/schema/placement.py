"""Say which pool of a mixed cluster each pipeline stage runs on."""

from autotune.schema.cluster import Cluster
from autotune.schema.stages import stage_pool_names

Placement = tuple[tuple[str, ...], ...]
"""The pools of each stage. Where it has several, each has an equal part of its replicas."""


def placement_of(cluster: Cluster, pp: int, stage_devices: str | None) -> Placement:
    """Return the stated placement, or else the one that fills the pools in their order.

    On a cluster of one kind, no stage names a pool.
    """
    if not cluster.pools:
        return ((),) * pp
    if stage_devices is not None:
        return stage_pool_names(stage_devices)
    stages: list[tuple[str, ...]] = []
    for name, pool in zip(cluster.pool_names, cluster.pools, strict=True):
        stages += [(name,)] * (pool.devices * pp // cluster.devices)
    return tuple(stages)


def stages_fill_pools(cluster: Cluster, pp: int) -> bool:
    """Return whether each of so many stages can lie within one pool."""
    return all(pool.devices * pp % cluster.devices == 0 for pool in cluster.pools)
