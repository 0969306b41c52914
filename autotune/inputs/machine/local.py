"""Find the node that cluster=local stands for.

It is this machine or, on a Ray head without a GPU, one of the Ray cluster's GPU nodes.
"""

from collections.abc import Callable
from contextlib import suppress

from autotune.inputs.machine import host
from autotune.inputs.machine.host import Node
from autotune.inputs.machine.torch_probe import UnusableGpu
from autotune.schema.request import RaySettings
from autotune.schema.units import counted

FindRayNode = Callable[[RaySettings], tuple[Node, int] | None]
"""Returns a GPU node of that Ray cluster and how many are like it, or None if it has no GPU."""


class NodeFinder:
    """Finds the node only once in a command, since asking Ray takes seconds.

    `notes` tell the user what was found.
    """

    def __init__(self, find_ray_node: FindRayNode | None = None, known: Node | None = None) -> None:
        """`known` is the node, if a run has already shown it."""
        self._find_ray_node = find_ray_node
        self._node = known
        self.notes: list[str] = []

    def node(self, ray: RaySettings) -> Node:
        """Return the node that cluster=local stands for."""
        if self._node is None:
            self._node = self._ray_node(ray) or host.this_node()
        return self._node

    def _ray_node(self, ray: RaySettings) -> Node | None:
        if ray.address is None:
            return None
        with suppress(UnusableGpu):  # a head needs no GPU of its own
            if host.gpus():
                return None
        if self._find_ray_node is None:
            self.notes.append(
                "cluster=local is this machine's CPU here, since only sweep, train and calibrate "
                "ask Ray for its GPUs. Name them with cluster=."
            )
            return None
        found = self._find_ray_node(ray)
        if found is None:
            self.notes.append(
                "The Ray cluster has no GPU, so cluster=local is a CPU like this machine's."
            )
            return None
        node, node_count = found
        self.notes.append(_ray_cluster_note(node, node_count))
        return node


def _ray_cluster_note(node: Node, node_count: int) -> str:
    gpus = f"{len(node.gpus)} x {node.gpus[0].device}"
    note = f"The Ray cluster has {counted(node_count, 'node')} of {gpus}."
    if node_count > 1:
        devices = node_count * len(node.gpus)
        note += f" By default a trial takes one node, and cluster.devices={devices} spans them all."
    return note
