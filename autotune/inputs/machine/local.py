"""What cluster=local stands for: this machine or, from a Ray head without a GPU, one of that cluster's GPU nodes."""

from collections.abc import Callable
from contextlib import suppress

from autotune.inputs.machine import host
from autotune.inputs.machine.drivers import UnusableGpu
from autotune.inputs.machine.host import Node
from autotune.schema.request import RaySettings
from autotune.schema.units import counted

FindRayNode = Callable[[RaySettings], tuple[Node, int] | None]
"""Returns a GPU node of that Ray cluster and how many are like it, or None if it has no GPU."""


class Local:
    """Finds the node once for a command, since asking Ray takes seconds."""

    def __init__(self, find_ray_node: FindRayNode | None = None) -> None:
        self._find_ray_node = find_ray_node
        self._node: Node | None = None
        self.notes: list[str] = []

    def node(self, ray: RaySettings) -> Node:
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
                "cluster=local is this machine's CPU here, since only sweep, train and calibrate ask Ray for its GPUs. "
                "Name them with cluster=."
            )
            return None
        found = self._find_ray_node(ray)
        if found is None:
            self.notes.append(
                "The Ray cluster has no GPU, so cluster=local is a CPU like this machine's."
            )
            return None
        node, count = found
        note = f"The Ray cluster has {counted(count, 'node')} of {len(node.gpus)} x {node.gpus[0].device}."
        if count > 1:
            note += f" By default a trial takes one node, and cluster.devices={count * len(node.gpus)} spans them all."
        self.notes.append(note)
        return node
