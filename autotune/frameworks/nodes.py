"""On a mixed cluster, the order of the nodes is what puts each stage's ranks on its pool."""

from dataclasses import dataclass, replace
from itertools import groupby

from autotune.frameworks.limits import Limit
from autotune.schema.cluster import Cluster
from autotune.schema.placement import placement_of

WHOLE_NODES_RULE = (
    "torchrun numbers a node's ranks in a row, so neighbouring stages on one pool must fill whole "
    "nodes"
)


@dataclass(frozen=True)
class NodeGroup:
    """These nodes of one pool have consecutive node ranks."""

    pool: Cluster
    first_node: int
    nodes: int

    @property
    def last_node(self) -> int:
        """The rank of the group's last node."""
        return self.first_node + self.nodes - 1

    @property
    def cluster(self) -> Cluster:
        """The part of the pool that these nodes are."""
        return replace(self.pool, devices=self.nodes * self.pool.devices_on_a_node)


def node_groups(cluster: Cluster, pp: int, stage_devices: str | None) -> tuple[NodeGroup, ...]:
    """Return a mixed cluster's nodes in the order of their ranks, or none if no order will do.

    Every target numbers its ranks by stage first.
    """
    stages = placement_of(cluster, pp, stage_devices)
    parts = [(name, cluster.devices // pp // len(names)) for names in stages for name in names]
    if sum(ranks for _, ranks in parts) != cluster.devices:
        return ()
    groups: list[NodeGroup] = []
    for name, neighbours in groupby(parts, key=lambda part: part[0]):
        pool = cluster.pool(name)
        nodes, spare_ranks = divmod(sum(ranks for _, ranks in neighbours), pool.devices_on_a_node)
        if spare_ranks:
            return ()
        groups.append(NodeGroup(pool, groups[-1].last_node + 1 if groups else 0, nodes))
    return tuple(groups)


WHOLE_NODES = Limit(
    WHOLE_NODES_RULE,
    lambda problem, pp, stage_devices: (
        not problem.cluster.pools or node_groups(problem.cluster, pp, stage_devices)
    ),
    export_only=True,
)
