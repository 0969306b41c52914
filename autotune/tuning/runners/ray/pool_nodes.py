"""Find the nodes of a Ray cluster that make up each pool of a mixed cluster.

A pool's nodes have the label `pool=NAME`, or else a custom resource `NAME`, or else GPUs of the
pool's kind. This module only reads what `ray.nodes()` lists.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

from autotune.inputs.machine.catalogue import PartName
from autotune.schema.cluster import Cluster
from autotune.schema.errors import BadInput
from autotune.schema.units import counted

RayNode = Mapping[str, Any]
"""One entry of `ray.nodes()`."""

GPU_KIND_PREFIX = "accelerator_type:"
"""Ray names the kind of a node's GPUs by a resource that starts with this."""
POOL_LABEL = "pool"
MARKER_SHARE = 0.001
"""A bundle takes this much of a resource that only marks a node, as Ray's own tasks do."""


@dataclass(frozen=True)
class PoolNodes:
    """These are one pool's nodes, and what a bundle asks of Ray in order to lie on one of them."""

    nodes: Sequence[RayNode]
    resources: Mapping[str, float] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def is_by_gpu_kind(self) -> bool:
        """Return whether the nodes were found by their GPUs, and not by the pool's name."""
        return any(name.startswith(GPU_KIND_PREFIX) for name in self.resources)


def device_resource(cluster: Cluster) -> str:
    """Return the name of the Ray resource that stands for one of the cluster's devices."""
    return "CPU" if cluster.platform == "cpu" else "GPU"


def ranks_by_node(cluster: Cluster, nodes: Sequence[RayNode]) -> list[int]:
    """Return how many ranks each live node could hold, if nothing else ran."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    return [
        int(min(node.get(device_resource(cluster), 0), node.get("CPU", 0))) for node in resources
    ]


def find_pools(cluster: Cluster, nodes: Sequence[RayNode]) -> dict[str, PoolNodes]:
    """Return each pool's nodes by its name.

    Raise `BadInput` if a pool has too few, since Ray would wait for them for ever.
    """
    alive = [node for node in nodes if node["Alive"]]
    found = {name: _nodes_of(cluster.pool(name), alive) for name in cluster.pool_names}
    for first, second in combinations(found, 2):
        is_guessed = found[first].is_by_gpu_kind or found[second].is_by_gpu_kind
        if is_guessed and any(node in found[second].nodes for node in found[first].nodes):
            raise BadInput(
                f"Ray's accelerator types do not tell the pool {first} from the pool {second}. "
                f"{_how_to_mark(first)} Do likewise for {second}."
            )
    for name, own in found.items():
        pool = cluster.pool(name)
        ranks = ranks_by_node(pool, own.nodes)
        if not pool.copies_in(ranks):
            raise BadInput(
                f"cluster.pools.{name}.devices={pool.devices} needs {counted(pool.nodes, 'node')} "
                f"with {counted(pool.devices_on_a_node, device_resource(pool))} each, but that "
                f"pool's nodes in the Ray cluster have {ranks}. Lower it or the pool's "
                "devices_per_node, or add nodes."
            )
    return found


def _nodes_of(pool: Cluster, nodes: Sequence[RayNode]) -> PoolNodes:
    name = str(pool.name)
    if labelled := [node for node in nodes if _pool_label(node) == name]:
        return PoolNodes(labelled, labels={POOL_LABEL: name})

    resources = sorted({resource for node in nodes for resource in node["Resources"]})
    gpu_kinds = [resource for resource in resources if resource.startswith(GPU_KIND_PREFIX)]
    for marker in (name, *(kind for kind in gpu_kinds if _is_of_device(kind, pool.device))):
        if marked := [node for node in nodes if marker in node["Resources"]]:
            return PoolNodes(marked, resources={marker: MARKER_SHARE})

    labels = sorted({f"{POOL_LABEL}={_pool_label(node)}" for node in nodes if _pool_label(node)})
    by_kind = "" if pool.platform == "cpu" else f", or GPUs of the kind {pool.device}"
    raise BadInput(
        f"The Ray cluster lacks the pool {name}: no node has the label {POOL_LABEL}={name}, or a "
        f"resource called {name}{by_kind}. Its nodes have "
        f"{', '.join([*labels, *gpu_kinds]) or 'no such label'}. {_how_to_mark(name)}"
    )


def _pool_label(node: RayNode) -> str | None:
    label: str | None = node.get("Labels", {}).get(POOL_LABEL)
    return label


def _is_of_device(gpu_kind: str, device: str) -> bool:
    """Return whether Ray's name may mean this device. It calls an h100-nvl just H100."""
    family, _, _ = device.partition("-")
    model = PartName.of(gpu_kind.removeprefix(GPU_KIND_PREFIX)).model
    return model in (PartName.of(device).model, PartName.of(family).model)


def _how_to_mark(name: str) -> str:
    return f"Start that pool's nodes with `ray start --labels {POOL_LABEL}={name}`."
