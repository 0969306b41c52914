"""Ask a Ray cluster which GPUs it has, for a driver whose own machine has none."""

from collections import Counter
from dataclasses import replace
from typing import Any

from autotune.inputs.machine import host
from autotune.inputs.machine.host import Node
from autotune.schema.cluster import Cluster
from autotune.schema.errors import AutotuneError, BadInput
from autotune.schema.request import RaySettings
from autotune.tuning.runners.interrupts import interruptible
from autotune.tuning.runners.ray.connection import connected, prepare_environment
from autotune.tuning.runners.ray.pool_nodes import GPU_KIND_PREFIX

ANY_CLUSTER = Cluster(device="cpu", platform="cpu", devices=1, devices_per_node=1, memory_bytes=1)
"""`connected` takes a cluster only to size an instance of our own, which joining never starts."""


def ray_gpu_node(settings: RaySettings) -> tuple[Node, int] | None:
    """Return a GPU node of the commonest size and how many have that size.

    Return None if the Ray cluster has no GPU.
    """
    prepare_environment(settings.address)
    with connected(settings, ANY_CLUSTER, 1):
        nodes = _gpu_nodes()
        if not nodes:
            return None
        kinds = _gpu_kinds(nodes)
        if len(kinds) > 1:
            raise BadInput(
                f"ray.address={settings.address} has GPUs of several kinds: {', '.join(kinds)}. "
                "Name them as pools, as in cluster=32xh100+64xa100-80gb, or join a Ray cluster "
                "of one kind."
            )
        # A rank takes one GPU and one CPU. Of sizes that are equally common, the largest wins.
        nodes_by_size = Counter(int(min(node["GPU"], node["CPU"])) for node in nodes)
        size = max(nodes_by_size, key=lambda size: (nodes_by_size[size], size))
        node = _described_by_a_worker(settings.start_timeout_s)
    return replace(node, gpus=node.gpus[:1] * size), nodes_by_size[size]


def _gpu_kinds(nodes: list[dict[str, float]]) -> list[str]:
    resources = {name for node in nodes for name in node}
    labels = [name for name in resources if GPU_KIND_PREFIX in name]
    return sorted(label.removeprefix(GPU_KIND_PREFIX) for label in labels)


@interruptible
def _gpu_nodes() -> list[dict[str, float]]:
    """Return the resources of each live node that can run a rank on a GPU."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return [node for node in nodes if min(node.get("GPU", 0), node.get("CPU", 0)) >= 1]


@interruptible
def _described_by_a_worker(timeout_s: float) -> Node:
    """Return a node as a worker sees it that holds one GPU, as each rank of a trial will."""
    import ray
    from ray.exceptions import GetTimeoutError, RayError, RayTaskError

    describe: Any = ray.remote(num_gpus=1, num_cpus=1, max_retries=0)(host.this_node)
    try:
        node: Node = ray.get(describe.remote(), timeout=timeout_s)
    except GetTimeoutError as error:
        raise AutotuneError(
            f"The Ray cluster did not have a GPU free within ray.start_timeout_s={timeout_s:g}. "
            "Other jobs hold them."
        ) from error
    except RayError as error:
        if isinstance(error, RayTaskError):
            reason = str(error.cause)
        else:
            reason = str(error).strip().splitlines()[-1]
        raise AutotuneError(
            f"A GPU node of the Ray cluster could not describe itself. {reason}\n"
            "Every node needs the same autotune, and a torch that can use its GPUs."
        ) from error
    if not node.gpus:
        raise AutotuneError(
            "Ray lists GPUs on a node where torch sees none. Check the driver there and the "
            "--num-gpus that Ray was started with, or use cluster=cpu."
        )
    return node
